"""Turns hidden states into a few figures for each position, holding one block of logits at a time."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor

from rlhf.data.demonstrations import IGNORED

BLOCK_ELEMENTS = {True: 2**26, False: 2**29}
"""The most logits that exist at once: on a CPU, and on a GPU. Smaller blocks would slow the product."""
CHUNK_ELEMENTS = {True: 2**21, False: 2**26}
"""A block is read in chunks of this many, of which a softmax makes several fp32 copies."""

Outputs = slice | list[int]
Reader = Callable[[Tensor, Outputs], Tensor]
"""From the logits of some of a pass's outputs, and which those are, to [outputs, figures]."""
_Part = tuple[list[int] | None, Outputs]
"""Rows of a chunk, or None for all, and the outputs that they are."""


def rows_in(elements: dict[bool, int], on_cpu: bool, vocabulary: int) -> int:
    return max(1, elements[on_cpu] // vocabulary)


def cross_entropy(targets: Sequence[int], device: torch.device) -> Reader:
    """With no targets, for a pass made only to keep step, the loss is 0."""
    wanted = torch.tensor(targets or [IGNORED], device=device)

    def read(logits: Tensor, outputs: Outputs) -> Tensor:
        return torch.nn.functional.cross_entropy(logits.float(), wanted[outputs], reduction="none")[:, None]

    return read


@dataclass
class Blocks:
    head: Callable[[Tensor], Tensor]
    """From hidden states to a new tensor of logits, which its own backward pass must not need."""
    weights: list[Tensor]
    """The head's that are trained."""
    vocabulary: int
    read: Reader
    places: list[int] | None = None
    """For each output its row of the hidden states, if some are read more than once."""

    def __call__(self, hidden: Tensor) -> Tensor:
        """[outputs, figures]"""
        self._outputs = len(self.places or hidden)
        self._chunk = rows_in(CHUNK_ELEMENTS, hidden.is_cpu, self.vocabulary)
        size = rows_in(BLOCK_ELEMENTS, hidden.is_cpu, self.vocabulary)
        # The last is a full one, since the backward pass need not compute it again.
        self._blocks = [slice(max(0, end - size), end) for end in range(len(hidden), 0, -size)][::-1]
        # ZeRO needs a weight's and a bias's gradients in one order on all ranks, whatever their lengths.
        if self._outputs <= self._chunk and len(self.weights) < 2:
            logits = self.head(hidden)
            return self.read(_taken(logits, self.places), slice(0, self._outputs))
        if not torch.is_grad_enabled():
            return self.forward(hidden, for_backward=False)
        return _InBlocks.apply(self, hidden, *self.weights)

    def forward(self, hidden: Tensor, for_backward: bool) -> Tensor:
        kind, figures = hidden.device.type, None
        self._autocast = kind, torch.get_autocast_dtype(kind), torch.is_autocast_enabled(kind)
        self._last: list[tuple[Tensor, Tensor]] = []
        for block in self._blocks:
            self._last.clear()
            self._last.append(self._logits(hidden[block], for_backward))
            for chunk, parts in self._chunks(self._last[0][1], block):
                for rows, outputs in parts:
                    part = self.read(_taken(chunk, rows), outputs)
                    if figures is None:  # small tensors that outlive each chunk would scatter a CPU's heap
                        figures = part.new_empty(self._outputs, part.shape[1])
                    figures[outputs] = part
            del chunk
        assert figures is not None
        return figures

    def backward(self, hidden: Tensor, gradient: Tensor) -> list[Tensor | None]:
        """The gradients of the hidden states, and of each weight."""
        of_hidden = torch.empty_like(hidden)
        of_weights: list[Tensor | None] = [None] * len(self.weights)
        for block in reversed(self._blocks):
            of_hidden[block], *more = self._backward_through(hidden[block], block, gradient)
            # There is none where the CPU's fast path has added it to the weight's already.
            of_weights = [
                new if old is None else old.add_(new) for old, new in zip(of_weights, more, strict=True)
            ]
            del more
        return [of_hidden, *of_weights]

    def _backward_through(self, hidden: Tensor, block: slice, gradient: Tensor) -> tuple[Tensor, ...]:
        hidden, logits = self._last.pop() if self._last else self._logits(hidden, for_backward=True)
        for chunk, parts in self._chunks(logits, block):
            with torch.enable_grad():
                leaf = chunk.detach().requires_grad_()
                found = (
                    torch.autograd.grad(self.read(_taken(leaf, rows), outputs), leaf, gradient[outputs])[0]
                    for rows, outputs in parts
                )
                total = next(found)
                for more in found:
                    total = total + more
            chunk.copy_(total)  # a chunk's gradient takes its place
        return torch.autograd.grad(logits, [hidden, *self.weights], logits.data, allow_unused=True)

    def _logits(self, hidden: Tensor, for_backward: bool) -> tuple[Tensor, Tensor]:
        hidden = hidden.detach().requires_grad_(for_backward)
        with torch.set_grad_enabled(for_backward), torch.autocast(*self._autocast):
            return hidden, self.head(hidden)

    def _chunks(self, logits: Tensor, block: slice) -> Iterator[tuple[Tensor, list[_Part]]]:
        """Each with the outputs that read it, at most a chunk's worth at a time, and their rows in it."""
        size = self._chunk
        for first, chunk in zip(range(block.start, block.stop, size), logits.data.split(size), strict=True):
            if self.places is None:
                yield chunk, [(None, slice(first, first + len(chunk)))]
                continue
            order, places = self._by_place
            start, end = places.searchsorted([first, first + len(chunk)])
            parts = (slice(at, min(at + size, end)) for at in range(start, end, size))
            is_read_once = end - start == len(chunk)
            yield (
                chunk,
                [(None if is_read_once else (places[p] - first).tolist(), order[p].tolist()) for p in parts],
            )

    @cached_property
    def _by_place(self) -> tuple[np.ndarray, np.ndarray]:
        places = np.array(self.places)
        order = places.argsort(kind="stable")
        return order, places[order]


def _taken(logits: Tensor, rows: list[int] | None) -> Tensor:
    return logits if rows is None else logits.index_select(0, torch.tensor(rows, device=logits.device))


class _InBlocks(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, blocks: Blocks, hidden: Tensor, *weights: Tensor) -> Tensor:
        ctx.blocks = blocks
        ctx.save_for_backward(hidden)
        return blocks.forward(hidden, for_backward=True)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        return None, *ctx.blocks.backward(*ctx.saved_tensors, *gradients)
