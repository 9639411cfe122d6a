"""The tokens that top-k and top-p left at each position, a bit for each token of the vocabulary.

Long answers have too many of those for memory, so theirs go to a temporary file.
"""

import math
import os
import tempfile
import weakref
from bisect import bisect_right
from itertools import groupby
from typing import NamedTuple

import torch
from torch import Tensor

from rlhf.core.errors import InputError

HELD_BYTES = {True: 2**25, False: 2**28}
"""The most that a rollout keeps on the device: a CPU, and a GPU."""
_SPARSE_BYTES = 5
"""A byte that is not 0, with its place."""


class _Piece(NamedTuple):
    first: int
    shape: torch.Size
    offset: int
    size: int


class Spool:
    """A file with no name, which lasts as long as any answer in it."""

    def __init__(self) -> None:
        self._file, self._size = tempfile.TemporaryFile(), 0  # noqa: SIM115
        weakref.finalize(self, self._file.close)

    def write(self, first: int, bits: Tensor) -> _Piece:
        data = bits.flatten()
        if 0 < _SPARSE_BYTES * data.count_nonzero() < len(data):
            places = data.nonzero()[:, 0]
            data = torch.cat([places.int().view(torch.uint8), data[places]])
        try:
            self._file.write(data.cpu().numpy().data)
            self._file.flush()
        except OSError as error:
            raise InputError(
                f"Cannot keep the tokens that top-k and top-p allowed in {tempfile.gettempdir()}: "
                f"{error.strerror}. Set TMPDIR to a folder with more room."
            ) from error
        self._size += len(data)
        return _Piece(first, bits.shape, self._size - len(data), len(data))

    def read(self, piece: _Piece, device: torch.device) -> Tensor:
        stored = bytearray(os.pread(self._file.fileno(), piece.size, piece.offset))
        data = torch.frombuffer(stored, dtype=torch.uint8).to(device)
        if piece.size < piece.shape.numel():
            places, values = data.tensor_split([piece.size - piece.size // _SPARSE_BYTES])
            data = data.new_zeros(piece.shape.numel()).index_put_((places.view(torch.int32),), values)
        return data.view(piece.shape)


class Spooled:
    """One answer's, indexed by a list of positions as the tensor [tokens, vocabulary / 8] would be."""

    def __init__(self, spool: Spool, device: torch.device) -> None:
        self._spool, self._device, self._pieces, self.length = spool, device, list[_Piece](), 0

    def extend(self, bits: Tensor) -> None:
        self._pieces.append(self._spool.write(self.length, bits))
        self.length += len(bits)

    def __getitem__(self, positions: list[int]) -> Tensor:
        def piece_of(position: int) -> _Piece:
            return self._pieces[bisect_right(self._pieces, position, key=lambda piece: piece.first) - 1]

        return torch.cat(
            [
                self._spool.read(piece, self._device)[[position - piece.first for position in own]]
                for piece, own in groupby(positions, piece_of)
            ]
        )


def spool_for(answers: int, tokens: int, vocabulary: int, device: torch.device) -> Spool | None:
    too_many = answers * tokens * math.ceil(vocabulary / 8) > HELD_BYTES[device.type == "cpu"]
    return Spool() if too_many else None


class KeptTape:
    """A batch's while it is decoded. With a spool the device holds a window of each answer, as a ring."""

    def __init__(
        self, answers: int, tokens: int, vocabulary: int, device: torch.device, spool: Spool | None
    ) -> None:
        width = math.ceil(vocabulary / 8)
        fitting = max(1, HELD_BYTES[device.type == "cpu"] // (answers * width))
        self._window = min(tokens, fitting) if spool else tokens
        self._bits = torch.zeros(answers, self._window, width, dtype=torch.uint8, device=device)
        self._spooled = [Spooled(spool, device) for _ in range(answers)] if spool else []
        self._draws = 0

    def write(self, answers: Tensor, positions: Tensor, bits: Tensor) -> None:
        self._bits[answers, positions % self._window] = bits

    def make_room(self, drawn: Tensor) -> None:
        """Once after each draw. `drawn` is [answers, tokens], and 1 where an answer has a token."""
        self._draws += 1
        if self._spooled and self._draws % self._window == 0:
            for answer, length in enumerate(drawn.sum(1).tolist()):
                self.of(answer, length)

    def of(self, answer: int, length: int) -> Tensor | Spooled:
        if not self._spooled:
            return self._bits[answer, :length]
        spooled = self._spooled[answer]
        if new := [position % self._window for position in range(spooled.length, length)]:
            spooled.extend(self._bits[answer, new])
        return spooled
