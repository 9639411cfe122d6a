"""Which part of each trainable tensor a rank keeps on the disk, in checkpoints and snapshots."""

import os
from dataclasses import dataclass
from pathlib import Path

import torch
from torch import Tensor

from rlhf.engine.base import Learner, Sharded
from rlhf.engine.ranks import Ranks
from rlhf.runs.shared_disk import ranks_without


@dataclass(frozen=True)
class Shares:
    """Each tensor is flattened and cut into equal runs, one for each writer, as ZeRO-3 cuts it for ranks.

    A sole writer's share is the tensor in its own shape. A rank that is no writer has an empty one.
    """

    ranks: Ranks
    writers: tuple[int, ...]
    """The ranks that can write to the run's folder. The main one is the first."""

    @classmethod
    def among_those_that_see(cls, folder: Path, ranks: Ranks) -> "Shares":
        """Collective."""
        others = ranks_without(folder, ranks, os.W_OK)
        return cls(ranks, tuple(rank for rank in range(ranks.size) if rank not in others))

    @property
    def writes(self) -> bool:
        return self.ranks.rank in self.writers

    def largest(self, shape: torch.Size) -> int:
        return -(-shape.numel() // len(self.writers))

    def span(self, shape: torch.Size) -> slice:
        """Where this rank's share lies in the flattened tensor."""
        if not self.writes:
            return slice(0, 0)
        start = self.largest(shape) * self.writers.index(self.ranks.rank)
        return slice(min(start, shape.numel()), min(start + self.largest(shape), shape.numel()))

    def shaped(self, values: Tensor, shape: torch.Size) -> Tensor:
        return values.view(shape) if self.writers == (self.ranks.rank,) else values

    def read(self, model: Learner, name: str, field: str) -> Tensor:
        """This rank's share, in host memory. Collective."""
        shape = model.shapes[name]
        if isinstance(model, Sharded) and len(self.writers) == self.ranks.size:
            values = model.read_shard(name, field)
        else:
            values = model.read(name, field).flatten()[self.span(shape)]
        # A view would keep the whole of a gathered tensor alive.
        return self.shaped(values.to("cpu", copy=self.ranks.size > 1), shape)

    def write(self, model: Learner, name: str, field: str, share: Tensor) -> None:
        """Collective."""
        shape, values = model.shapes[name], share.flatten().to(model.device)
        if isinstance(model, Sharded) and len(self.writers) == self.ranks.size:
            model.write_shard(name, field, values)
            return
        if self.ranks.size > 1:
            whole = values.new_zeros(shape.numel())
            whole[self.span(shape)] = values
            values = self.ranks.sum(whole.view(torch.int32)).view(torch.float32)  # integers keep every bit
        model.write(name, field, values.view(shape))
