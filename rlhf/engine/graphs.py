"""Runs the same work again and again on a GPU, without launching each kernel from Python."""

import warnings
from collections.abc import Callable
from functools import cache

import torch

from rlhf.core.errors import first_line


class Replayed:
    """`work` must change its state in place, keep its shapes, and never wait for the device."""

    def __init__(self, work: Callable[[], None], device: torch.device) -> None:
        self._work, self._device = work, device
        self._again: Callable[[], None] | None = None

    def __call__(self) -> None:
        if self._again is not None:
            self._again()
        elif self._device.type == "cuda":
            self._again = _recorder(self._device).run_and_record(self._work)
        else:
            self._work()


class _GraphRecorder:
    """A graph serves one rollout, since the weights' 16-bit copies move. Its memory goes to the next."""

    def __init__(self, device: torch.device) -> None:
        self._stream = torch.cuda.Stream(device)
        # Only the first is kept, for its pool. Dropping a graph frees the stream's cuBLAS workspace,
        # so none may be dropped between the recording of another and its last replay.
        self._first: torch.cuda.CUDAGraph | None = None

    def run_and_record(self, work: Callable[[], None]) -> Callable[[], None]:
        self._stream.wait_stream(torch.cuda.current_stream())
        try:
            with torch.cuda.stream(self._stream):
                work()  # libraries set themselves up on their first call, which cannot be recorded
                return self._record(work)
        finally:
            torch.cuda.current_stream().wait_stream(self._stream)

    def _record(self, work: Callable[[], None]) -> Callable[[], None]:
        graph = torch.cuda.CUDAGraph()
        # Not torch.cuda.graph, which empties the allocator's cache. NCCL's threads may go on meanwhile.
        graph.capture_begin(self._first.pool() if self._first else None, capture_error_mode="thread_local")
        wait_was = torch.cuda.get_sync_debug_mode()
        try:
            # torch then refuses a wait before CUDA sees it, which would spoil the recording for good.
            with warnings.catch_warnings(action="ignore"):
                torch.cuda.set_sync_debug_mode("error")
            work()
        except RuntimeError as error:
            warnings.warn(f"Decoding without a CUDA graph: {first_line(error)}", stacklevel=1)
            return work
        finally:
            torch.cuda.set_sync_debug_mode(wait_was)
            graph.capture_end()
            self._first = self._first or graph
        return graph.replay


_recorder = cache(_GraphRecorder)
