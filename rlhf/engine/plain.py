"""Plain torch on one device: fp32 trainable weights, with autocast for a 16-bit compute type."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn

from rlhf.config.schema import LearnerConfig, TrainConfig
from rlhf.engine.base import WEIGHT, Learner, Placed, Version
from rlhf.engine.cpu.gradients import GradientBlock
from rlhf.engine.cpu.linear import limit_kernel_caches, speed_up_linear_layers
from rlhf.engine.experts import compute_in, find_experts, rounded, router_weights
from rlhf.engine.optimizer import AdamW, LossScale, Update
from rlhf.engine.ranks import Ranks
from rlhf.engine.sharing import FrozenWeights

MICRO_BATCH_TOKENS = {True: 384, False: 4096}
"""The default: on a CPU, and on a GPU."""


@dataclass
class PlainEngine:
    settings: TrainConfig
    device: torch.device
    dtype: torch.dtype
    ranks: Ranks = field(default_factory=Ranks)

    def __post_init__(self) -> None:
        self.loss_scale = LossScale.for_dtype(self.dtype)
        self.frozen_weights = FrozenWeights()
        if self.device.type == "cpu" and self.settings.fast_path:
            limit_kernel_caches()
        if self.device.type == "cuda":
            # It plans anew for each shape, and ours seldom repeat.
            torch.backends.cuda.enable_cudnn_sdp(False)

    @property
    def micro_batch_tokens(self) -> int:
        return self.settings.micro_batch_tokens or MICRO_BATCH_TOKENS[self.device.type == "cpu"]

    def learner(self, module: nn.Module, settings: LearnerConfig, ema_decay: float | None = None) -> Learner:
        return PlainLearner(self, module, settings, ema_decay)

    def frozen(self, module: nn.Module, *, shard: bool, offload: bool) -> Placed:
        return PlainModel(self, module.requires_grad_(False), offload)

    def close(self) -> None:
        """Plain models go with their last reference."""

    def first_broken(self, names: Iterable[str], sizes: Tensor, limit: float = torch.inf) -> str | None:
        """The last layer's first: that is where a backward pass starts, and NaN spreads from there."""
        broken = [
            name for name, size in zip(names, self.ranks.sum(sizes).tolist(), strict=True) if not size < limit
        ]
        return broken[-1] if broken else None


class PlainModel:
    def __init__(self, engine: PlainEngine, module: nn.Module, offload: bool = False) -> None:
        exact = {layer.weight for layer in module.modules() if isinstance(layer, nn.Embedding)}
        exact |= router_weights(module)
        for weight in module.parameters():
            if weight.requires_grad:
                weight.data = weight.data.float()
            elif weight.ndim > 1 and weight.is_floating_point() and weight not in exact:
                weight.data = weight.data.to(engine.dtype)  # only what would be rounded in every pass anyway
        self._experts = [
            layer
            for layer in find_experts(module).values()
            if any(weight.ndim > 1 and weight.dtype != engine.dtype for weight in layer.parameters())
        ]
        for layer in self._experts:
            compute_in(layer, engine.dtype)
        if not offload:
            engine.frozen_weights.share(module)
        self.engine = engine
        self.device = engine.device
        self.micro_batch_tokens = engine.micro_batch_tokens
        self.can_replay = self.device.type == "cuda"
        self._home = torch.device("cpu") if offload else engine.device
        self.module = self._forward = module.to(self._home)
        self._gradients: GradientBlock | None = None
        if engine.settings.fast_path and self.device.type == "cpu":
            if any(weight.requires_grad for weight in module.parameters()):
                self._gradients = GradientBlock(module)
            if engine.dtype == torch.float32:  # in bf16 torch calls oneDNN itself
                speed_up_linear_layers(module, self._gradients)

    def __call__(self, batch: Any) -> Tensor:
        with self._autocast():
            return self._forward(batch)

    @contextmanager
    def inference(self, many_passes: bool = False) -> Iterator[None]:
        self._move(self.device)
        # An outer autocast keeps its 16-bit copies of the weights from one token to the next.
        try:
            with torch.no_grad(), self._autocast(), rounded(self._experts, self.engine.dtype):
                yield
        finally:
            self._move(self._home)

    def in_step(self, count: int) -> int:
        return count

    def _move(self, device: torch.device) -> None:
        if self._home != self.device:
            self.module.to(device)

    def _autocast(self) -> torch.autocast:
        sixteen_bit = self.engine.dtype != torch.float32
        return torch.autocast(
            self.device.type, self.engine.dtype if sixteen_bit else None, enabled=sixteen_bit
        )


class PlainLearner(PlainModel):
    def __init__(
        self, engine: PlainEngine, module: nn.Module, settings: LearnerConfig, ema_decay: float | None
    ) -> None:
        super().__init__(engine, module)
        self._weights = {name: weight for name, weight in module.named_parameters() if weight.requires_grad}
        self._optimizer = AdamW(module, settings.weight_decay, ema_decay)
        self.shapes = {name: weight.shape for name, weight in self._weights.items()}
        self.fields = (WEIGHT, *self._optimizer.fields)
        self.updates = self._rewrites = 0

    @property
    def version(self) -> Version:
        return Version(self._rewrites, self.updates)

    def backward(self, loss: Tensor) -> None:
        (loss * self.engine.loss_scale.value).backward()

    def broken_gradient(self) -> str | None:
        return self.engine.first_broken(self._weights, self._gradient_norms())

    def broken_weight(self) -> str | None:
        weights = dict(self.module.named_parameters())
        return self.engine.first_broken(weights, magnitudes(weights.values()))

    def step(self, learning_rate: float) -> float:
        scale = self.engine.loss_scale.value
        norm = self._gradient_norms().norm() / scale
        self.updates += 1
        divisor = scale * ((norm + 1e-6) / self.engine.settings.max_grad_norm).clamp(min=1)
        self._optimizer.update = Update(learning_rate, self.updates, divisor)
        self._optimizer.step()
        self.discard()
        return float(norm)

    def discard(self) -> None:
        self.module.zero_grad()

    def make_room(self) -> None:
        if self._gradients:
            self._gradients.free()

    def read(self, name: str, field: str) -> Tensor:
        weight = self._weights[name]
        return weight.detach() if field == WEIGHT else self._optimizer.state_of(weight)[field]

    def write(self, name: str, field: str, value: Tensor) -> None:
        self._rewrites += 1
        self.read(name, field).copy_(value)

    def frozen_tensors(self) -> Iterator[tuple[str, Tensor]]:
        return ((name, w.detach()) for name, w in self.module.named_parameters() if not w.requires_grad)

    def _gradient_norms(self) -> Tensor:
        zero = torch.zeros(1, device=self.device)
        return torch.stack(
            torch._foreach_norm([zero if w.grad is None else w.grad for w in self._weights.values()])
        )


def magnitudes(tensors: Iterable[Tensor]) -> Tensor:
    """The largest absolute value in each tensor; NaN if it holds one."""
    extremes = [torch.stack(t.detach().aminmax()) if t.numel() else t.new_zeros(2) for t in tensors]
    return torch.stack([pair.float() for pair in extremes]).abs().amax(1)
