"""Weights that are seldom read, kept out of memory for as long as the process wants them."""

import os
import weakref
from collections.abc import Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from tempfile import SpooledTemporaryFile
from typing import IO

import torch
from torch import Tensor

from rlhf.runs.storage import writing

_IN_MEMORY_BYTES = 2**26


class SpooledWeights(Mapping[str, Tensor]):
    """fp32 tensors in a file with no name, so that even a killed run leaves none behind."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._file = SpooledTemporaryFile(_IN_MEMORY_BYTES, dir=str(folder))  # noqa: SIM115 (closed below)
        self._places: dict[str, tuple[int, torch.Size]] = {}
        weakref.finalize(self, _discard, self._file)

    def put(self, name: str, tensor: Tensor) -> None:
        with writing(self._folder):
            if tensor.numel():  # a rank that does not see the folder has nothing to put there
                self._folder.mkdir(parents=True, exist_ok=True)
            self._places[name] = self._file.seek(0, os.SEEK_END), tensor.shape
            self._file.write(tensor.cpu().contiguous().numpy().data)
            self._file.flush()

    def __getitem__(self, name: str) -> Tensor:
        start, shape = self._places[name]
        tensor = torch.empty(shape, dtype=torch.float32)
        self._file.seek(start)
        self._file.readinto(tensor.numpy().data)
        return tensor

    def __iter__(self) -> Iterator[str]:
        return iter(self._places)

    def __len__(self) -> int:
        return len(self._places)


def _discard(file: IO[bytes]) -> None:
    with suppress(OSError):  # closing tries again what a full disk has refused
        file.close()
