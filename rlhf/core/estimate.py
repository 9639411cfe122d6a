"""A mean with its standard error."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import fmean


@dataclass(frozen=True)
class Estimate:
    mean: float
    error: float = 0.0
    count: int = 1
    """How many values it is the mean of."""

    @classmethod
    def of(cls, values: Sequence[float]) -> "Estimate":
        if not values:
            return cls(0.0, math.inf, 0)
        mean, count = fmean(values), len(values)
        if count == 1 or not math.isfinite(mean):
            return cls(mean, math.inf, count)
        return cls(mean, math.hypot(*(v - mean for v in values)) / math.sqrt(count * (count - 1)), count)

    @property
    def deviation(self) -> float:
        """That of one value."""
        return self.error * math.sqrt(self.count)
