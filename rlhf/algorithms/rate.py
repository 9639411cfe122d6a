"""`actor.learning_rate: auto`: the rate at which a step moves the policy as far as is wanted."""

import math
from dataclasses import dataclass

from rlhf.core.stateful import StatefulFields

TARGET = 0.03
"""The KL from the policy before a step to the one after it, in nats an answer."""
_FIRST_RATES = {False: 1e-6, True: 2e-5}
"""For all weights, and for LoRA: low enough for a large model, whose first step cannot be taken back."""
_HIGHEST_RATE = 1e-2
"""For a policy that no rate seems to move, such as one with a single token to choose."""
_MOST_RISE = 4.0
_LEAST_SEEN = 1e-8
_MOST_SURPRISE = 30.0
"""One step that blew up would otherwise hold the rate down long after it was undone."""
_WEIGHT_OF_THE_LATEST = 0.2
_OVERSHOOT, _WEIGHT_OF_AN_OVERSHOOT = 3.0, 0.5
"""A step that goes this many times too far does harm, while a short one only costs time."""
_MEASURED_IN_A_ROW, _THEN_EVERY = 25, 4


@dataclass
class RateController(StatefulFields):
    """A step's KL grows with the square of its rate, so one measurement tells which rate would have fitted.

    The schedule and the guards multiply that rate, and are not undone, since the rate applied is divided out.
    """

    rate: float | None = None
    """None until a step has been measured."""
    curvature: float | None = None
    """A running mean of a step's KL over the square of its rate."""
    measured: int = 0

    def present(self, is_lora: bool) -> float:
        return self.rate or _FIRST_RATES[is_lora]

    def is_due(self, step: int) -> bool:
        """A measurement costs a forward pass, and a rate that has been found changes slowly."""
        return self.measured < _MEASURED_IN_A_ROW or step % _THEN_EVERY == 0

    def observe(self, step_kl: float, rounding: float, rate: float, factor: float) -> None:
        """The step was taken at `rate` times `factor`. `rounding` has been taken off its KL already."""
        if not factor or not math.isfinite(step_kl + rounding):
            return
        # In 16 bits, a step of long answers has to go further than the target to be seen at all.
        target, unseen = max(TARGET, rounding), max(rounding / 2, _LEAST_SEEN)
        if self.curvature is None and step_kl < unseen:
            self._move(rate, rate * max(2.0, math.sqrt(target / unseen)))
            return
        seen = max(step_kl, unseen) / (rate * factor) ** 2
        if self.curvature is not None:
            seen = min(seen, self.curvature * (1 if step_kl < unseen else _MOST_SURPRISE))
        self.measured += 1
        overshot = step_kl > _OVERSHOOT * target * factor**2
        share = max(_WEIGHT_OF_AN_OVERSHOOT if overshot else _WEIGHT_OF_THE_LATEST, 1 / self.measured)
        self.curvature = seen if self.curvature is None else self.curvature + share * (seen - self.curvature)
        self._move(rate, math.sqrt(target / self.curvature))

    def _move(self, rate: float, fitting: float) -> None:
        self.rate = min(fitting, _MOST_RISE * rate, _HIGHEST_RATE)
