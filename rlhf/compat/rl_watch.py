"""Follows the figures of another trainer's RL run, and says when it should stop."""

import math
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from rlhf.core.findings import Finding
from rlhf.guards import trends
from rlhf.guards.series import CoarseSeries
from rlhf.reports.dialects import TRL
from rlhf.reports.log import numbers

STOP = (*trends.COLLAPSE, *trends.ANSWER_COLLAPSE, trends.stalled)
WARN = (*trends.NO_SIGNAL, *trends.FIXED_LIMITS)
"""A run can begin like this and still learn."""


class RLWatch:
    """Each rank notes its own figures, and judges the mean over ranks of what `take` gives."""

    def __init__(self, patience: int) -> None:
        self.is_rl = False
        self.spacing = 0
        """Steps between the latest two rows."""
        self._patience = patience
        self._trends = trends.Trends(STOP, TRL.settings, CoarseSeries)
        self._row: dict[str, float] = {}
        self._hears_every_step = False
        self._last_step = 0
        self._collapsed_since: int | None = None

    def note_step(self, figures: Mapping[str, float]) -> None:
        row = TRL.translate(figures)
        self._hears_every_step |= "reward" in row
        if self._hears_every_step:
            self._row = row

    def note_log(self, logs: dict[str, Any]) -> None:
        row = TRL.translate(numbers(logs))
        if "reward" in row and "eval_loss" not in row and not self._hears_every_step:
            self._row = row

    def take(self) -> list[float]:
        """For each figure its value or 0, then for each whether it is there: as many numbers on any rank."""
        row, self._row = {name: value for name, value in self._row.items() if math.isfinite(value)}, {}
        return [row.get(name, 0.0) for name in trends.FIGURES] + [float(n in row) for n in trends.FIGURES]

    def judge(self, step: int, means: list[float]) -> tuple[list[Finding], Finding | None]:
        """What the figures show, and the cause if the run should stop."""
        count = len(trends.FIGURES)
        figures = zip(trends.FIGURES, means[:count], means[count:], strict=True)
        row = {name: value / share for name, value, share in figures if share}
        if not row:
            return [], None
        self.is_rl, self.spacing, self._last_step = True, step - self._last_step, step
        collapse = self._trends.observe(step, row)
        findings = collapse + self._trends.judge(step, WARN)
        if not collapse:
            self._collapsed_since = None
            return findings, None
        self._collapsed_since = since = self._collapsed_since or step
        if step - since + 1 < self._patience:
            return findings, None
        cause = collapse[0]
        return findings, replace(cause, message=f"This has lasted since step {since}. {cause.message}")
