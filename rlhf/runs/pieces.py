"""Reads a checkpoint's tensors one at a time, however many ranks wrote them."""

import math
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path

import torch
from safetensors import safe_open
from torch import Tensor


class Pieces:
    """Under one key, the files hold consecutive runs of the flattened tensor, in the order given."""

    def __init__(self, files: Iterable[Path]) -> None:
        self._pieces: dict[str, list[tuple[Path, list[int]]]] = {}
        for path in files:
            with safe_open(path, "pt") as file:
                for key in file.keys():  # noqa: SIM118 (not a dict)
                    self._pieces.setdefault(key, []).append((path, file.get_slice(key).get_shape()))

    def shapes(self, prefix: str) -> dict[str, list[int]]:
        """Of the first piece under each key, which is the tensor's own if it is the only one."""
        keys = (key for key in self._pieces if key.startswith(prefix))
        return {key.removeprefix(prefix): self._pieces[key][0][1] for key in keys}

    def read(self, key: str, span: slice) -> Tensor:
        """A run of the flattened tensor. Only the files that hold some of it are opened."""
        values, offset = torch.empty(span.stop - span.start, dtype=torch.float32), 0
        for path, shape in self._pieces[key]:
            start, stop = max(span.start, offset), min(span.stop, offset + math.prod(shape))
            if start < stop:
                with safe_open(path, "pt") as file:
                    piece = file.get_tensor(key).flatten()
                    values[start - span.start : stop - span.start] = piece[start - offset : stop - offset]
            offset += math.prod(shape)
        return values


class StoredTensors(Mapping[str, Tensor]):
    """One field of one model. A tensor is read from the disk, whole, each time that it is looked up."""

    def __init__(self, pieces: Pieces, prefix: str, shapes: Mapping[str, list[int]]) -> None:
        self._pieces, self._prefix, self._shapes = pieces, prefix, shapes

    def part(self, name: str, span: slice) -> Tensor:
        return self._pieces.read(self._prefix + name, span)

    def __getitem__(self, name: str) -> Tensor:
        shape = self._shapes[name]
        return self.part(name, slice(0, math.prod(shape))).view(shape)

    def __contains__(self, name: object) -> bool:
        return name in self._shapes

    def __iter__(self) -> Iterator[str]:
        return iter(self._shapes)

    def __len__(self) -> int:
        return len(self._shapes)
