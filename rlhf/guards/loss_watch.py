"""Watches one loss, as plain numbers, for the three ways it shows a dead run."""

import math
from collections import deque
from statistics import median
from typing import Any

from rlhf.core.findings import Finding

WINDOW = 50
NEAR_ZERO = 0.02
"""A loss that has just been this low can reach 0.0 by rounding."""
RECENT = 5
ZEROS_FOR_ALARM = 2
"""One zero can be a batch with nothing to learn from."""
ZEROS_DESPITE_GRADIENT = 8
"""A norm can be that of weight decay, of an auxiliary loss, or of clipping after an overflow."""
SPIKE_HISTORY = 2
TRAINING_SPIKE_FACTOR = 20.0
"""For a supervised loss, which is steadier than a critic's."""
EPISODE_GAP = 25
"""Findings of a kind that are no more steps apart than this are one episode."""
OVERFLOW = (
    "Likely cause: overflow, most often in fp16, or too high a learning rate. Keep trainable weights in "
    "fp32, compute in bf16 or fp32, and lower the learning rate."
)


class LossWatch:
    """Finds `non_finite`, `zero_loss` and `loss_spike` on every step that shows them."""

    def __init__(self, name: str = "loss", *, spike_factor: float = 100.0) -> None:
        self.name = name
        self.spike_factor = spike_factor
        self.zero_streak = 0
        """How many of the latest losses were 0.0 for no good reason."""
        self.zero_since = 0
        self._sizes: deque[float] = deque(maxlen=WINDOW)

    def observe(self, step: int, loss: float | None, grad_norm: float | None = None) -> list[Finding]:
        """None means not measured."""
        findings = self._non_finite(step, loss, grad_norm)
        if loss is not None and math.isfinite(loss):
            if loss == 0 and not self._zero_is_earned(grad_norm):
                findings += self._zero(step, grad_norm)
            else:
                findings += self._spike(step, loss)
                self.zero_streak = 0
                self._sizes.append(abs(float(loss)))
        return findings

    def state_dict(self) -> dict[str, Any]:
        return {"sizes": list(self._sizes), "zero_streak": self.zero_streak, "zero_since": self.zero_since}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._sizes = deque(state["sizes"], maxlen=WINDOW)
        self.zero_streak = state["zero_streak"]
        self.zero_since = state["zero_since"]

    def _non_finite(self, step: int, loss: float | None, grad_norm: float | None) -> list[Finding]:
        if loss is not None and not math.isfinite(loss):
            seen = f"The {self.name} is {loss}"
        elif grad_norm is not None and not math.isfinite(grad_norm):
            seen = f"The gradient norm is {grad_norm}"
            if loss is not None:
                seen += f" while the {self.name} is {loss:.4g}"
        else:
            return []
        return [Finding("non_finite", step, f"{seen}. {OVERFLOW}")]

    def _zero_is_earned(self, grad_norm: float | None) -> bool:
        if grad_norm is not None and not math.isfinite(grad_norm):
            return False
        # A policy's loss can be 0.0 from the start and still teach. A loss that rounds to 0.0 teaches little.
        if grad_norm and (not self._sizes or grad_norm < NEAR_ZERO):
            return True
        return any(size < NEAR_ZERO for size in list(self._sizes)[-RECENT:])

    def _zero(self, step: int, grad_norm: float | None) -> list[Finding]:
        if self.zero_streak == 0:
            self.zero_since = step
        self.zero_streak += 1
        has_gradient = grad_norm is not None and 0 < grad_norm < math.inf
        if self.zero_streak < (ZEROS_DESPITE_GRADIENT if has_gradient else ZEROS_FOR_ALARM):
            return []
        if self._sizes:
            seen = f"The {self.name} fell from {self._sizes[-1]:.4g} to exactly 0.0"
        else:
            seen = f"The {self.name} has been exactly 0.0 from the start"
        advice = (
            "Likely cause: it is really NaN, from overflow in fp16 or int8 weights, and the logger hides "
            "that; or every target is masked. Keep trainable weights in fp32, compute in bf16 or fp32, and "
            "check that truncation leaves something to learn from."
        )
        return [Finding("zero_loss", step, f"{seen}, so nothing is being learned. {advice}")]

    def _spike(self, step: int, loss: float) -> list[Finding]:
        if abs(loss) <= self.spike_factor or len(self._sizes) < SPIKE_HISTORY:
            return []
        usual = median(self._sizes)
        if abs(loss) <= self.spike_factor * usual:
            return []
        message = (
            f"The {self.name} jumped to {loss:.4g} from a usual {usual:.4g}. Likely cause: too high a "
            "learning rate, overflow in fp16, or a corrupt batch. Lower the learning rate, keep trainable "
            "weights in fp32, and look at the data of this step."
        )
        return [Finding("loss_spike", step, message)]
