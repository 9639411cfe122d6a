"""AdamW with the two things that the trainer needs beneath any engine: a skipped step, and an EMA."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim.adamw import adamw

from rlhf.core.stateful import StatefulFields

_BETAS = (0.9, 0.95)
_EPSILON = 1e-6
"""Large enough that a gradient of pure rounding noise is not blown up to a full step."""


@dataclass(frozen=True)
class Update:
    learning_rate: float
    number: int
    """Counts applied updates, from 1."""
    grad_divisor: Tensor | None = None


class AdamW(torch.optim.Optimizer):
    """Sees fp32 master weights: whole under plain torch, and flat shards under ZeRO.

    The EMA is optimizer state, so it is sharded, offloaded and saved with no code of its own.
    """

    def __init__(self, module: nn.Module, weight_decay: float, ema_decay: float | None) -> None:
        trainable = [weight for weight in module.parameters() if weight.requires_grad]
        groups = [
            {"params": [w for w in trainable if w.ndim > 1], "weight_decay": weight_decay},
            {"params": [w for w in trainable if w.ndim <= 1], "weight_decay": 0.0},
        ]
        super().__init__([group for group in groups if group["params"]], {"lr": 0.0})
        self.ema_decay = ema_decay
        self.fields = ("exp_avg", "exp_avg_sq", *(["ema"] if ema_decay is not None else []))
        self.update: Update | None = None
        """With None, a step changes nothing. DeepSpeed has no other way to drop gradients."""

    def state_of(self, weight: Tensor) -> dict[str, Tensor]:
        state = self.state[weight]
        if not state:
            state.update(exp_avg=torch.zeros_like(weight), exp_avg_sq=torch.zeros_like(weight))
            if self.ema_decay is not None:
                state["ema"] = weight.detach().clone()
        return state

    @torch.no_grad()
    def step(self, closure: Any = None) -> Any:
        for group in self.param_groups:
            weights = [weight for weight in group["params"] if weight.grad is not None]
            states = [self.state_of(weight) for weight in weights]
            if self.update is None or not weights:
                continue
            steps_before = torch.full((len(weights),), self.update.number - 1.0, device=weights[0].device)
            adamw(
                weights,
                [weight.grad for weight in weights],
                [state["exp_avg"] for state in states],
                [state["exp_avg_sq"] for state in states],
                [],
                list(steps_before.unbind()),
                fused=True,
                grad_scale=self.update.grad_divisor,
                amsgrad=False,
                beta1=_BETAS[0],
                beta2=_BETAS[1],
                lr=self.update.learning_rate,
                weight_decay=group["weight_decay"],
                eps=_EPSILON,
                maximize=False,
            )
            if self.ema_decay is not None:
                torch._foreach_lerp_([state["ema"] for state in states], weights, 1 - self.ema_decay)


@dataclass
class LossScale(StatefulFields):
    """fp16's loss scale, shared by actor and critic so that they overflow and recover together."""

    value: float = 1.0
    enabled: bool = False
    clean_updates: int = 0

    @classmethod
    def for_dtype(cls, dtype: torch.dtype) -> "LossScale":
        return cls(2.0**12, enabled=True) if dtype == torch.float16 else cls()

    def load_state_dict(self, state: dict[str, Any]) -> None:
        if state["enabled"] == self.enabled:  # a run may be resumed in another type
            super().load_state_dict(state)

    def back_off(self) -> bool:
        """False at the floor, where the scale is no longer to blame."""
        if not self.enabled or self.value <= 1:
            return False
        self.value /= 2
        self.clean_updates = 0
        return True

    def succeed(self) -> None:
        self.clean_updates += 1
        if self.enabled and self.clean_updates % 500 == 0:
            self.value = min(2 * self.value, 2.0**16)
