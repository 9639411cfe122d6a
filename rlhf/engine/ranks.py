"""The processes of a run. With one process, every call here is a no-op."""

import platform
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

from rlhf.core.errors import InputError

T = TypeVar("T")


@dataclass(frozen=True)
class Ranks:
    rank: int = 0
    size: int = 1
    gathers: ClassVar[int] = 0
    """How many this process has begun. The others are waiting for a rank that has begun fewer."""

    @property
    def is_main(self) -> bool:
        return self.rank == 0

    def share(self, items: Sequence[T]) -> list[T]:
        """This rank's part of a batch."""
        return list(items[self.rank :: self.size])

    def join(self, share: Sequence[T]) -> list[T]:
        """The whole batch again, in the order it had before `share`."""
        shares = self.gather(list(share))
        return [shares[i % self.size][i // self.size] for i in range(sum(map(len, shares)))]

    def gather(self, value: T) -> list[T]:
        if self.size == 1:
            return [value]
        Ranks.gathers += 1
        values: list[Any] = [None] * self.size
        dist.all_gather_object(values, value)
        return values

    def sum(self, tensor: Tensor) -> Tensor:
        if self.size > 1:
            dist.all_reduce(tensor)
        return tensor

    def broadcast(self, tensor: Tensor) -> Tensor:
        if self.size > 1:
            dist.broadcast(tensor, src=0)
        return tensor

    def most(self, count: int, device: torch.device) -> int:
        if self.size == 1:
            return count
        counts = torch.tensor([count], device=device)
        dist.all_reduce(counts, dist.ReduceOp.MAX)
        return int(counts.item())

    def together(self, work: Callable[[], T]) -> T:
        """Run `work` on each rank. If it fails on one it fails on all, so none is left waiting."""
        failure = None
        try:
            result = work()
        except InputError as error:
            failure = error
        for rank, (raised, host) in enumerate(self.gather((failure, failure and platform.node()))):
            if raised is not None:
                error_here = failure or raised
                if rank:  # the first node may well have the file that another lacks
                    error_here.args = (f"{raised} (That was rank {rank}, on {host}.)",)
                raise error_here
        return result

    def on_main(self, work: Callable[[], T]) -> T:
        """Run `work` on the main rank only, and hand its result or its failure to all."""
        result: Any = self.together(work if self.is_main else lambda: None)
        return self.gather(result)[0]
