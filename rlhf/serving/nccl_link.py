"""NCCL's own calls, for a group with another program. torch's `nccl.init_rank` fails on recent Pythons."""

import ctypes
from ctypes import byref, c_size_t, c_void_p

import torch
from torch import Tensor

from rlhf.core.errors import ServerError

_TYPES = {
    torch.uint8: 1,
    torch.int32: 2,
    torch.int64: 4,
    torch.float16: 6,
    torch.float32: 7,
    torch.bfloat16: 9,
}
"""ncclDataType_t."""
_SUM = _ROOT = 0


class _UniqueId(ctypes.Structure):
    _fields_ = (("internal", ctypes.c_byte * 128),)


class Link:
    """An NCCL group of its own, beside the run's, in which this process is rank 0."""

    def __init__(self, device: torch.device) -> None:
        if device.type != "cuda":
            raise ServerError("vllm.transfer: nccl needs a GPU. Use disk.")
        self._library = ctypes.CDLL("libnccl.so.2")  # the one that torch has loaded
        self._library.ncclGetErrorString.restype = ctypes.c_char_p
        self._device, self._id, self._group = device, _UniqueId(), c_void_p()
        self._call("ncclGetUniqueId", byref(self._id))
        self.unique_id = bytes(self._id)

    def join(self, size: int) -> None:
        self._call("ncclCommInitRank", byref(self._group), size, self._id, _ROOT)
        self._in_place("ncclAllReduce", torch.zeros(1), _SUM)  # vLLM's workers greet every new group so

    def broadcast(self, tensor: Tensor) -> None:
        self._in_place("ncclBroadcast", tensor, _ROOT)

    def _in_place(self, collective: str, tensor: Tensor, option: int) -> None:
        tensor, stream = tensor.to(self._device).contiguous(), torch.cuda.current_stream(self._device)
        address, count = c_void_p(tensor.data_ptr()), c_size_t(tensor.numel())
        described = address, address, count, _TYPES[tensor.dtype]
        self._call(collective, *described, option, self._group, c_void_p(stream.cuda_stream))
        stream.synchronize()

    def _call(self, name: str, *arguments: object) -> None:
        with torch.cuda.device(self._device):
            if status := getattr(self._library, name)(*arguments):
                cause = self._library.ncclGetErrorString(status).decode()
                raise ServerError(f"{name} failed: {cause}. See NCCL_DEBUG=WARN, or set vllm.transfer=disk.")
