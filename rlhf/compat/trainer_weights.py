"""The weights of a `transformers.Trainer`'s model, whole or sharded."""

import math
from collections.abc import Iterable

import torch


class SpareWeights:
    """A copy in host memory, because finite gradients can still give non-finite weights."""

    def __init__(self, weights: list[torch.nn.Parameter], step: int) -> None:
        self._weights = weights
        self.refresh(step)

    def refresh(self, step: int) -> None:
        self.step = step
        self._copies = [_shard(weight).to("cpu", copy=True) for weight in self._weights]

    def restore(self) -> None:
        for weight, copy in zip(self._weights, self._copies, strict=True):
            _shard(weight).copy_(copy)


def trainable_weights(model: torch.nn.Module) -> list[torch.nn.Parameter]:
    return [weight for weight in model.parameters() if weight.requires_grad]


def _shard(tensor: torch.Tensor) -> torch.Tensor:
    """This rank's part of a ZeRO-3 or FSDP tensor, or all of an ordinary one."""
    local = getattr(tensor, "ds_tensor", tensor).detach()
    return local.to_local() if hasattr(local, "to_local") else local


def largest_size(tensors: Iterable[torch.Tensor]) -> float:
    """The largest magnitude. Unlike a sum of squares, it cannot overflow on finite numbers."""
    shards = [_shard(tensor.coalesce().values() if tensor.is_sparse else tensor) for tensor in tensors]
    return float(torch.nn.utils.get_total_norm([shard for shard in shards if shard.numel()], math.inf))
