"""Turns a log's figures into the coordinates that the page draws."""

import math
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from rlhf.report.diagnosis import Diagnosis

WIDTH, HEIGHT = 480, 200
LEFT, RIGHT, TOP, BOTTOM = 50, 466, 14, 176
MAX_POINTS = 300
SMOOTH_FROM = 60
LARGEST = 1e100
"""Figures are drawn no larger than this, so that arithmetic on them stays finite."""

Array = NDArray[np.float64]


@dataclass(frozen=True)
class Panel:
    title: str
    column: str
    companion: str = ""
    """A sparser column in the same unit, drawn as dots."""
    companion_name: str = ""
    share: bool = False


PANELS = (
    Panel("Reward", "reward", "eval/reward", "held out"),
    Panel("KL from the reference, nats", "kl"),
    Panel("Answer length, content tokens", "answer_tokens", "probe/answer_tokens", "no floor"),
    Panel("Answer length, words", "answer_words"),
    Panel("Empty answers", "empty_share", "probe/empty_share", "no floor", share=True),
    Panel("Chance of ending below the floor", "early_end", share=True),
    Panel("Distinct words", "distinct_share", share=True),
    Panel("Answers cut off", "cutoff_share", share=True),
    Panel("Entropy, nats", "entropy"),
    Panel("Actor loss", "actor_loss"),
    Panel("Critic loss", "critic_loss"),
    Panel("Loss", "loss", "eval_loss", "evaluation"),
    Panel("Gradient norm", "grad_norm"),
    Panel("Actor gradient norm", "actor_grad_norm"),
    Panel("KL coefficient", "kl_coefficient"),
    Panel("Learning rate", "learning_rate"),
    Panel("Win rate over the reference", "eval/win_rate", share=True),
)


@dataclass(frozen=True)
class Mark:
    position: float
    label: str
    style: str = ""


@dataclass(frozen=True)
class Chart:
    panel: Panel
    latest: str
    line: str
    band: str
    """The outline of each stretch's extremes, where `line` is their mean."""
    points: list[tuple[float, float]]
    dots: list[tuple[float, float]]
    non_finite: list[float]
    levels: list[Mark]
    events: list[Mark]
    x_ticks: list[Mark]
    y_ticks: list[Mark]
    logarithmic: bool


class _Axis:
    def __init__(self, low: float, high: float, start: int, end: int, *, logarithmic: bool = False) -> None:
        self.logarithmic = logarithmic
        self._start, self._end = start, end
        self._low, self._high = self._warp(np.array([low, high]))
        if self._high - self._low <= 1e-9 * abs(self._high):
            margin = abs(self._high) / 2 or 1.0
            self._low, self._high = self._low - margin * (low != 0), self._high + margin

    def _warp(self, values: Array) -> Array:
        return np.sign(values) * np.log10(1 + np.abs(values)) if self.logarithmic else values

    def place(self, values: Array | list[float]) -> list[float]:
        share = (self._warp(np.asarray(values, dtype=float)) - self._low) / (self._high - self._low)
        return np.round(self._start + share * (self._end - self._start), 1).tolist()

    def ticks(self, *, whole: bool = False) -> list[float]:
        rough = max((self._high - self._low) / 5, 1.0 if whole or self.logarithmic else 1e-300)
        unit = 10.0 ** math.floor(math.log10(rough))
        gap = next(unit * times for times in (1, 2, 5, 10) if unit * times >= rough)
        ticks = [gap * index for index in range(math.ceil(self._low / gap), math.floor(self._high / gap) + 1)]
        return [math.copysign(10 ** abs(t), t) if t and self.logarithmic else t for t in ticks]


def build_charts(diagnosis: Diagnosis) -> list[Chart]:
    rows = diagnosis.log.rows
    if not rows:
        return []
    steps = np.array([row.step for row in rows], dtype=float)
    x_axis = _Axis(steps.min(), max(steps.max(), steps.min() + 1), LEFT, RIGHT)
    events = _event_marks(diagnosis, x_axis)
    names = {name for row in rows for name in row.values}
    parts = [Panel(f"Reward: {name[7:]}", name) for name in sorted(names) if name.startswith("reward/")]

    def column(name: str) -> tuple[Array, Array]:
        present = [row for row in rows if name in row.values] if name in names else []
        return np.array([row.step for row in present], float), np.array([row.values[name] for row in present])

    return [
        _chart(panel, column(panel.column), column(panel.companion), diagnosis.log.reference, x_axis, events)
        for panel in (*PANELS, *parts)
        if panel.column in names or panel.companion in names
    ]


def _event_marks(diagnosis: Diagnosis, x_axis: _Axis) -> list[Mark]:
    """The guards' events, or the findings where no guard ran; one mark for each pixel and action."""
    happened = [(event.step, event.kind, str(event.action)) for event in diagnosis.log.events]
    happened = happened or [(finding.step, finding.kind, "finding") for finding in diagnosis.findings]
    marks: dict[tuple[int, str], Mark] = {}
    for x, (step, kind, action) in zip(x_axis.place([h[0] for h in happened]), happened, strict=True):
        x = min(max(x, LEFT), RIGHT)
        label = f"{diagnosis.log.step_name} {step}: {kind}, {action}"
        marks.setdefault((round(x / 3), action), Mark(x, label, action))
    return list(marks.values())


def _chart(
    panel: Panel,
    series: tuple[Array, Array],
    companion: tuple[Array, Array],
    reference: dict[str, float],
    x_axis: _Axis,
    events: list[Mark],
) -> Chart:
    steps, values = _finite(*series)
    dot_steps, dot_values = _finite(*companion)
    levels = {"reference": reference[panel.column]} if panel.column in reference else {}
    if panel.column == "answer_tokens" and reference.get("floor"):
        levels["floor"] = reference["floor"]
    y_axis = _value_axis(panel, np.concatenate([values, dot_values, list(levels.values())]))

    def points(xs: Array, ys: Array) -> list[tuple[float, float]]:
        return list(zip(x_axis.place(xs), y_axis.place(ys), strict=True))

    middles, means, lows, highs = _summarise(steps, values)
    line = points(middles, means)
    broken = np.concatenate([at[~np.isfinite(figures)] for at, figures in (series, companion)])
    x_ticks, y_ticks = x_axis.ticks(whole=True), y_axis.ticks()
    return Chart(
        panel,
        latest=_figure(series[1][-1], panel) if len(series[1]) else "",
        line=_path(line),
        band=_path(points(middles, highs) + points(middles, lows)[::-1]) if len(line) < len(values) else "",
        points=line if len(values) <= SMOOTH_FROM / 2 else [],
        dots=points(dot_steps, dot_values)[:: len(dot_steps) // MAX_POINTS + 1],
        non_finite=sorted({round(x) for x in x_axis.place(broken)}),
        levels=[
            Mark(y_axis.place([level])[0], _figure(level, panel), name) for name, level in levels.items()
        ],
        events=events,
        x_ticks=[Mark(x, f"{tick:,.0f}") for x, tick in zip(x_axis.place(x_ticks), x_ticks, strict=True)],
        y_ticks=[
            Mark(y, _figure(tick, panel)) for y, tick in zip(y_axis.place(y_ticks), y_ticks, strict=True)
        ],
        logarithmic=y_axis.logarithmic,
    )


def _finite(steps: Array, values: Array) -> tuple[Array, Array]:
    keep = np.isfinite(values)
    return steps[keep], values[keep].clip(-LARGEST, LARGEST)


def _value_axis(panel: Panel, values: Array) -> _Axis:
    if panel.share or not len(values):
        return _Axis(values.min(initial=0.0), values.max(initial=1.0), BOTTOM, TOP)
    low, high = values.min(), values.max()
    if low >= 0 and not panel.column.startswith("reward"):
        low = 0.0
    # One spike would flatten everything else.
    spiky = np.abs(values).max() > 100 * max(float(np.median(np.abs(values))), 1.0)
    margin = 0.0 if spiky else (high - low) * 0.06
    return _Axis(low - margin if low else 0.0, high + margin, BOTTOM, TOP, logarithmic=bool(spiky))


def _summarise(steps: Array, values: Array) -> tuple[Array, Array, Array, Array]:
    """The middle step, mean, minimum and maximum of each stretch, so that thinning hides no spike."""
    if len(values) <= SMOOTH_FROM:
        return steps, values, values, values
    stretches = min(MAX_POINTS, max(SMOOTH_FROM, len(values) // 5))
    starts = np.arange(stretches) * len(values) // stretches
    sizes = np.diff(starts, append=len(values))
    middles, means = np.add.reduceat(steps, starts) / sizes, np.add.reduceat(values, starts) / sizes
    return middles, means, np.minimum.reduceat(values, starts), np.maximum.reduceat(values, starts)


def _path(points: list[tuple[float, float]]) -> str:
    return " ".join(f"{x:g},{y:g}" for x, y in points)


def _figure(value: float, panel: Panel) -> str:
    if panel.share and math.isfinite(value):
        return f"{value:.0%}"
    return f"{value:,.0f}" if 100 <= abs(value) < 1e5 else f"{value:.3g}"
