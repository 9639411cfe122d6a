"""Writes safetensors files one tensor at a time. The library's own writer needs all of a file's in memory."""

import json
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, Protocol

import torch
from torch import Tensor

CHUNK_ELEMENTS = 2**22
"""A tensor is converted, or compared, this many elements at a time."""
_LARGEST_FILE = 50 * 10**9  # as in save_pretrained
_TYPE_NAMES = {
    torch.float64: "F64",
    torch.float32: "F32",
    torch.float16: "F16",
    torch.bfloat16: "BF16",
    torch.int64: "I64",
    torch.int32: "I32",
    torch.int16: "I16",
    torch.int8: "I8",
    torch.uint8: "U8",
    torch.bool: "BOOL",
}

Layout = Mapping[str, Tensor]
"""Tensors that give only a shape and a type, as on the meta device."""


class Sink(Protocol):
    """Takes each tensor of a layout once."""

    missing: Any

    def put(self, name: str, tensor: Tensor) -> None: ...


OpenSink = Callable[[Path, Layout], Sink]


class TensorFiles:
    """The headers are written first, so the tensors may come in any order."""

    def __init__(self, layouts: Mapping[Path, Layout]) -> None:
        self.missing: dict[str, tuple[Path, int, Tensor]] = {}
        """The place of each tensor that has not been written yet."""
        for path, layout in layouts.items():
            self._begin(path, layout)

    @classmethod
    def of_model(cls, folder: Path, layout: Layout, largest_file: int = _LARGEST_FILE) -> "TensorFiles":
        """Under the names that transformers looks for."""
        shards, room = list[dict[str, Tensor]](), -1
        for name, like in layout.items():
            if like.nbytes > room:
                shards.append({})
                room = largest_file
            shards[-1][name], room = like, room - like.nbytes
        if len(shards) == 1:
            return cls({folder / "model.safetensors": layout})
        files = {f"model-{at:05}-of-{len(shards):05}.safetensors": own for at, own in enumerate(shards, 1)}
        index = {
            "metadata": {"total_size": sum(like.nbytes for like in layout.values())},
            "weight_map": {name: file for file, own in files.items() for name in own},
        }
        (folder / "model.safetensors.index.json").write_text(json.dumps(index, indent=2))
        return cls({folder / file: own for file, own in files.items()})

    def put(self, name: str, tensor: Tensor) -> None:
        """In the type that the layout gives it."""
        path, offset, like = self.missing.pop(name)
        assert tensor.shape == like.shape, name
        with path.open("r+b") as file:
            file.seek(offset)
            for chunk in tensor.detach().reshape(-1).split(CHUNK_ELEMENTS):
                file.write(chunk.to("cpu", like.dtype).contiguous().view(torch.uint8).numpy().data)

    def _begin(self, path: Path, layout: Layout) -> None:
        header: dict[str, dict] = {"__metadata__": {"format": "pt"}}
        end = 0
        # The widest types come first, so that every tensor is aligned.
        for name, like in sorted(layout.items(), key=lambda item: (-item[1].itemsize, item[0])):
            start, end = end, end + like.nbytes
            header[name] = {
                "dtype": _TYPE_NAMES[like.dtype],
                "shape": like.shape,
                "data_offsets": [start, end],
            }
        text = json.dumps(header, separators=(",", ":")).encode()
        text += b" " * (-len(text) % 8)
        path.write_bytes(len(text).to_bytes(8, "little") + text)
        for name, like in layout.items():
            self.missing[name] = path, 8 + len(text) + header[name]["data_offsets"][0], like
