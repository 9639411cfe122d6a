"""The seam between the trainer and whatever runs its models. A method that says so is collective."""

from collections.abc import Iterator
from contextlib import AbstractContextManager
from typing import Any, NamedTuple, Protocol, runtime_checkable

import torch
from torch import Tensor, nn

from rlhf.config.schema import LearnerConfig
from rlhf.engine.optimizer import LossScale
from rlhf.engine.ranks import Ranks

WEIGHT = "weight"
"""The field of a trainable tensor that holds its fp32 value; the optimizer names the others."""
BUCKET_ELEMENTS = 50_000_000
"""Ranks gather and reduce this many weights at a time."""
LIVE_ELEMENTS = 1_000_000_000
"""ZeRO-3 fetches ahead, and keeps what the backward pass needs first, until this many weights are whole."""


class Version(NamedTuple):
    """Tells a learner's weights from all that it has held before in this process."""

    rewrites: int
    updates: int

    def follows(self, earlier: "Version") -> bool:
        """Whether training alone led from those weights to these, with no rollback in between."""
        return self.rewrites == earlier.rewrites


class Placed(Protocol):
    """A model on its device."""

    module: Any
    device: torch.device
    micro_batch_tokens: int

    @property
    def can_replay(self) -> bool:
        """Whether a forward pass could be recorded as a CUDA graph just now."""
        ...

    def __call__(self, batch: Any) -> Tensor: ...

    def inference(self, many_passes: bool = False) -> AbstractContextManager[None]:
        """No gradients. Collective. `many_passes` makes it worth gathering a sharded model once."""
        ...

    def in_step(self, count: int) -> int:
        """The largest `count` on any rank if forward passes are collective just now, else `count`."""
        ...


class Learner(Placed, Protocol):
    """A placed model with its optimizer."""

    shapes: dict[str, torch.Size]
    """Of the trainable tensors, by name."""
    fields: tuple[str, ...]
    updates: int

    @property
    def version(self) -> Version: ...

    def backward(self, loss: Tensor) -> None:
        """Add this rank's part of a loss that is summed over all ranks."""
        ...

    def broken_gradient(self) -> str | None:
        """The name of a tensor whose gradient is not finite on some rank. Collective."""
        ...

    def broken_weight(self) -> str | None:
        """The same for the weights. Collective."""
        ...

    def step(self, learning_rate: float) -> float:
        """Clip and apply the gradients, and return their norm before clipping. Collective."""
        ...

    def discard(self) -> None:
        """Drop the gradients. Collective."""
        ...

    def make_room(self) -> None:
        """Between steps, free what is kept only to speed up the next one."""
        ...

    def read(self, name: str, field: str) -> Tensor:
        """One whole fp32 tensor. Collective."""
        ...

    def write(self, name: str, field: str, value: Tensor) -> None:
        """Collective, with the same value on every rank."""
        ...

    def frozen_tensors(self) -> Iterator[tuple[str, Tensor]]:
        """The whole of each weight that is not trained. Collective."""
        ...


@runtime_checkable
class Sharded(Protocol):
    """A learner whose ranks each hold one of equal runs of every flattened tensor, in their order."""

    def read_shard(self, name: str, field: str) -> Tensor:
        """This rank's run, without padding. Collective."""
        ...

    def write_shard(self, name: str, field: str, values: Tensor) -> None:
        """Collective."""
        ...


class Engine(Protocol):
    ranks: Ranks
    device: torch.device
    dtype: torch.dtype
    loss_scale: LossScale

    def learner(
        self, module: nn.Module, settings: LearnerConfig, ema_decay: float | None = None
    ) -> Learner: ...

    def frozen(self, module: nn.Module, *, shard: bool, offload: bool) -> Placed: ...

    def close(self) -> None:
        """Lets go of every model that was placed. None may be used afterwards. Not collective."""
        ...
