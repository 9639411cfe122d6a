"""A mean with its standard error."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import fmean

Z_95 = 1.96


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

    @property
    def interval(self) -> list[float]:
        """95%, by the normal approximation."""
        return [self.mean - Z_95 * self.error, self.mean + Z_95 * self.error]

    @property
    def is_positive(self) -> bool:
        """Its whole interval is."""
        return self.mean > Z_95 * self.error


def wilson_interval(share: float, count: float) -> list[float]:
    """95%, for a share of so many trials. It stays within 0 and 1, and has a width at both."""
    spread = Z_95 * math.sqrt(share * (1 - share) * count + Z_95**2 / 4)
    ends = ((share * count + Z_95**2 / 2 + sign * spread) / (count + Z_95**2) for sign in (-1, 1))
    return [min(1.0, max(0.0, end)) for end in ends]
