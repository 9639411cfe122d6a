"""Applies gradients. A task's models are stepped together or not at all, on every rank alike."""

import math
from collections import defaultdict
from dataclasses import dataclass, field
from statistics import fmean

from rlhf.engine.base import Learner
from rlhf.engine.optimizer import LossScale


@dataclass
class Updates:
    """Those of one step."""

    learners: dict[str, Learner]
    rates: dict[str, float]
    loss_scale: LossScale
    fault: str | None = None
    overflow: bool = False
    count: int = 0
    figures: dict[str, list[float]] = field(default_factory=lambda: defaultdict(list))

    def mean(self, name: str) -> float | None:
        return fmean(self.figures[name]) if self.figures.get(name) else None

    def apply(self, figures: dict[str, float]) -> None:
        """`figures` are summed over all ranks. After a fault, nothing has been applied."""
        for name, value in figures.items():
            self.figures[name].append(value)
        self.fault = self._find_fault(figures)
        if self.fault:
            self.discard()
            return
        for name, learner in self.learners.items():
            self.figures[f"{name}_grad_norm"].append(learner.step(self.rates[name]))
        self.loss_scale.succeed()
        self.count += 1

    def discard(self) -> None:
        for learner in self.learners.values():
            learner.discard()

    def _find_fault(self, figures: dict[str, float]) -> str | None:
        for name, value in figures.items():
            if name.endswith("_loss") and not math.isfinite(value):
                return f"loss ({name})"
        for owner, learner in self.learners.items():
            if tensor := learner.broken_gradient():
                self.overflow = self.loss_scale.back_off()
                return f"gradient of the {owner}'s {tensor}"
        return None
