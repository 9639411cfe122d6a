"""One figure of a run, step after step, in bounded memory."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, field

from rlhf.core.estimate import Estimate

SHORT, LONG = 4, 16
"""Stretches, in rows: one for a sudden change, one for a change that noise hides."""
KEPT = 32
CERTAIN = 6.0
"""Standard errors. A run is judged at every step and against its luckiest stretch, so 3 would cry wolf."""


@dataclass
class Series:
    count: int = 0
    first: list[float] = field(default_factory=list)
    latest: list[float] = field(default_factory=list)
    peaks: list[list[float]] = field(default_factory=list)
    """The rows of the highest short stretch, and of the highest long one."""
    lowest: float = 0.0
    highest: float = 0.0
    squared_jumps: float = 0.0
    largest_squared_jump: float = 0.0

    def add(self, value: float) -> None:
        if self.latest:
            squared = (value - self.latest[-1]) ** 2
            self.squared_jumps += min(squared, self.largest_squared_jump)
            self.largest_squared_jump = max(squared, self.largest_squared_jump)
        else:
            self.lowest = self.highest = value
        self.count += 1
        self.lowest, self.highest = min(self.lowest, value), max(self.highest, value)
        self.first = [*self.first, value][:LONG]
        self.latest = [*self.latest, value][-KEPT:]
        for place, rows in enumerate(_ends(self.latest)):
            if place == len(self.peaks):
                self.peaks.append(rows)
            elif assured(Estimate.of(rows)) > assured(Estimate.of(self.peaks[place])):
                self.peaks[place] = rows

    @property
    def noise(self) -> float:
        """A row's deviation, from the jumps between rows: a trend hardly adds to those.

        The largest jump is left out, since it may be the collapse itself.
        """
        return math.sqrt(self.squared_jumps / max(1, self.count - 2) / 2)

    def now(self) -> list[Estimate]:
        return [Estimate.of(rows) for rows in _ends(self.latest)]

    def start(self) -> list[Estimate]:
        return [Estimate.of(rows) for rows in _ends(self.first[::-1])]

    def best(self) -> list[Estimate]:
        return [Estimate.of(rows) for rows in self.peaks]

    def changes(
        self, earlier: list[Estimate], certain: float = CERTAIN
    ) -> Iterator[tuple[Estimate, Estimate]]:
        """Each pair of an earlier stretch and a latest one that chance does not explain."""
        for now in self.now():
            for then in earlier:
                errors = (max(s.deviation, self.noise) / math.sqrt(s.count) for s in (then, now))
                gap = abs(now.mean - then.mean)
                if gap > certain * math.hypot(*errors) and not math.isclose(
                    now.mean, then.mean, rel_tol=1e-6
                ):
                    yield then, now


class CoarseSeries(Series):
    """Another trainer's row can be the mean of many steps, so a run can be ruined in its first stretch."""

    def start(self) -> list[Estimate]:
        return super().start() + self._opening()

    def best(self) -> list[Estimate]:
        return super().best() + self._opening()

    def _opening(self) -> list[Estimate]:
        """So few rows tell nothing until later ones have shown the noise."""
        if self.count < SHORT + LONG:
            return []
        return [Estimate.of(self.first[:rows]) for rows in range(2, SHORT)]


def assured(stretch: Estimate) -> float:
    """A level that one lucky row does not reach."""
    return stretch.mean - stretch.deviation


def _ends(values: list[float]) -> list[list[float]]:
    return [values[-size:] for size in (SHORT, LONG) if len(values) >= size]
