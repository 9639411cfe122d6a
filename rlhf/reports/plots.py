"""A log's figures as small SVG plots. Titles and keys are left to the page, so no user's text is drawn."""

import io
import math
import re
from collections import defaultdict
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np
from markupsafe import Markup

from rlhf.reports.diagnosis import Diagnosis
from rlhf.reports.log import LARGEST, Log

if TYPE_CHECKING:
    from matplotlib.axes import Axes

MAX_POINTS = 300
SMOOTH_FROM = 60

_VARIABLES = ("blue", "green", "amber", "orange", "violet", "red", "quiet", "rule")
COLOURS = {name: f"#01010{index}" for index, name in enumerate(_VARIABLES)}
"""Stand-ins, replaced in the SVG by the page's CSS variables, which follow light and dark."""
_ACTION_COLOURS = {"warn": "amber", "tighten": "orange", "skip": "quiet", "rollback": "violet"}
_STYLE: dict[Any, Any] = {"svg.fonttype": "none", "font.size": 8, "lines.linewidth": 1.3}
_ALWAYS = ("reward", "loss")
"""That these have not moved is news too."""
_OF_THE_OPTIMISER = ("actor_loss", "actor_grad_norm", "kl_coefficient", "learning_rate")
_PLACE = (0.105, 0.12, 0.865, 0.81)
_NO_METADATA = dict.fromkeys(("Creator", "Date", "Format", "Type"))


@dataclass(frozen=True)
class Panel:
    title: str
    column: str
    companion: str = ""
    """A sparser column in the same unit, drawn as dots."""
    companion_name: str = ""
    share: bool = False

    def label(self, value: float) -> str:
        if self.share and math.isfinite(value):
            return f"{value:.0%}"
        return f"{value:,.0f}" if 100 <= abs(value) < 1e5 else f"{value:.3g}"


PANELS = (
    Panel("Reward", "reward", "eval/reward", "held out"),
    Panel("Distance from the starting model (KL)", "kl"),
    Panel("Answer length, in tokens", "answer_tokens", "probe/answer_tokens", "when free to end at once"),
    Panel("Answer length, words", "answer_words"),
    Panel("Empty answers", "empty_share", "probe/empty_share", "when free to end at once", share=True),
    Panel("Chance of ending too early", "early_end", share=True),
    Panel("Words that are not repeats", "distinct_share", share=True),
    Panel("Answers cut off", "cutoff_share", share=True),
    Panel("Oddness to the starting model (surprise)", "probe/surprise"),
    Panel("Likeliest answers that are all the same", "probe/greedy_same", share=True),
    Panel("Variety of wording (entropy)", "entropy"),
    Panel("Groups with equal rewards", "flat_group_share", share=True),
    Panel("Actor loss", "actor_loss"),
    Panel("Critic loss", "critic_loss"),
    Panel("Loss", "loss", "eval_loss", "evaluation"),
    Panel("Accuracy", "accuracy", "eval/accuracy", "held out", share=True),
    Panel("Held-out loss", "eval/loss"),
    Panel("Gradient norm", "grad_norm"),
    Panel("Actor gradient norm", "actor_grad_norm"),
    Panel("KL coefficient", "kl_coefficient"),
    Panel("Learning rate", "learning_rate"),
    Panel("Wins over the starting model", "eval/win_rate", share=True),
)


@dataclass(frozen=True)
class Plot:
    title: str
    latest: str
    svg: Markup
    key: dict[str, str]
    """Each entry's CSS class and text."""
    has_moved: bool = True


def drawing() -> AbstractContextManager[None]:
    import matplotlib

    # Not the user's matplotlibrc. Setting the backend would import pyplot.
    defaults = {key: value for key, value in matplotlib.rcParamsDefault.items() if key != "backend"}
    return matplotlib.rc_context(defaults | _STYLE)


def new_axes() -> "Axes":
    from matplotlib.figure import Figure

    axes = Figure((5, 2.1), frameon=False).add_axes(_PLACE)
    axes.set_frame_on(False)
    axes.set_axisbelow(True)
    for axis in (axes.xaxis, axes.yaxis):
        axis.set_label_coords(0, 0)  # or every draw measures the ticks to place an empty label
    axes.grid(axis="y", color=COLOURS["rule"])
    axes.tick_params(bottom=False, left=False, labelcolor=COLOURS["quiet"], pad=2)
    return axes


def span_steps(axes: "Axes", steps: np.ndarray) -> None:
    axes.set_xlim(steps.min(), max(steps.max(), steps.min() + 1))
    axes.locator_params(axis="x", nbins=5, integer=True)
    axes.xaxis.set_major_formatter("{x:,.0f}")


def draw_plots(diagnosis: Diagnosis) -> list[Plot]:
    import matplotlib

    log, names = diagnosis.log, diagnosis.log.rows.names
    parts = [Panel(f"Reward: {name[7:]}", name) for name in sorted(names) if name.startswith("reward/")]
    panels = [panel for panel in (PANELS[0], *parts, *PANELS[1:]) if {panel.column, panel.companion} & names]
    if not panels:
        return []
    plots = []
    with drawing():
        # Axes and their ticks cost more to build than to draw, so all panels take turns on one.
        axes = new_axes()
        _draw_frame(axes, diagnosis)
        frame = set(axes.get_children())
        for index, panel in enumerate(panels):
            matplotlib.rcParams["svg.hashsalt"] = str(index)  # ids that are the same every time
            plots.append(_plot(axes, panel, log))
            for drawn in set(axes.get_children()) - frame:
                drawn.remove()
        if "eval/second_gain" in names:
            plots.insert(1, _gains_by_kl(new_axes(), log))
    return sorted(plots, key=lambda plot: not plot.has_moved)


def marked_steps(diagnosis: Diagnosis) -> dict[str, list[int]]:
    """The steps of the guards' events by action, or of the findings where no guard acted."""
    steps: dict[str, list[int]] = defaultdict(list)
    for event in diagnosis.log.events:
        steps[event.action].append(event.step)
    if diagnosis.findings and not steps:
        steps["finding"] = [finding.step for finding in diagnosis.findings]
    return steps


def _gains_by_kl(axes: "Axes", log: Log) -> Plot:
    """Over-optimisation is where the two curves part."""
    for name, colour in (("eval/gain", "blue"), ("eval/second_gain", "green")):
        pairs = (
            (row.values["eval/kl"], row.values[name])
            for row in log.rows
            if {"eval/kl", name} <= row.values.keys()
        )
        axes.plot(*zip((0, 0), *sorted(pairs), strict=True), marker="o", markersize=3, color=COLOURS[colour])
    key = {"trained": "● trained reward", "companion": "● second opinion"}
    return Plot("Held-out gain, by distance from the starting model (KL)", "", as_svg(axes), key)


def _draw_frame(axes: "Axes", diagnosis: Diagnosis) -> None:
    span_steps(axes, np.asarray(diagnosis.log.rows.steps))
    for action, marked in marked_steps(diagnosis).items():
        colour = COLOURS[_ACTION_COLOURS.get(action, "red")]
        places = _mark(axes, marked, "v", colour, height=1.03)
        axes.vlines(places, 0, 1, colour, transform=axes.get_xaxis_transform(), linewidth=0.7, alpha=0.45)


def _mark(axes: "Axes", steps: Any, marker: str, colour: str, height: float) -> np.ndarray:
    """Marks steps along the top, but only one of those too close to tell apart."""
    first, last = axes.get_xlim()
    places = np.clip(np.array(steps, float), first, last)
    places = places[np.unique(np.round(places / (last - first) * 150), return_index=True)[1]]
    heights = np.full(len(places), height)
    axes.plot(places, heights, marker, c=colour, ms=4.5, transform=axes.get_xaxis_transform(), clip_on=False)
    return places


def _plot(axes: "Axes", panel: Panel, log: Log) -> Plot:
    series, dots = log.rows.series(panel.column), log.rows.series(panel.companion)
    latest = panel.label(series[-1, 1]) if len(series) else ""
    broken = np.concatenate([points[~np.isfinite(points[:, 1]), 0] for points in (series, dots)])
    series, dots = (points[np.isfinite(points[:, 1])].clip(-LARGEST, LARGEST) for points in (series, dots))
    levels = {"reference": log.reference[panel.column]} if panel.column in log.reference else {}
    if panel.column == "answer_tokens" and log.reference.get("floor"):
        levels["floor"] = log.reference["floor"]

    key = {}
    scale(axes, panel, np.concatenate([series[:, 1], dots[:, 1], list(levels.values())]))
    draw_series(axes, series, COLOURS["blue"])
    for name, level in levels.items():
        dashes, sign, label = (
            (":", "┈", "shortest allowed") if name == "floor" else ("--", "╌", "starting model")
        )
        axes.plot(axes.get_xlim(), [level] * 2, dashes, color=COLOURS["quiet"], linewidth=0.8)
        key[name] = f"{sign * 2} {label} {panel.label(level)}"
    if len(dots):
        axes.plot(*dots[:: len(dots) // MAX_POINTS + 1].T, "o", color=COLOURS["green"], ms=4, clip_on=False)
        key["companion"] = f"● {panel.companion_name}"
    if len(broken):
        _mark(axes, broken, "x", COLOURS["red"], height=0.96)
        key["stop"] = "× not finite"
    if axes.get_yscale() != "linear":
        key["scale"] = "logarithmic scale"
    is_telling = panel.column not in _OF_THE_OPTIMISER and _has_moved(panel, series if len(series) else dots)
    return Plot(
        panel.title, latest, as_svg(axes), key, is_telling or panel.column in _ALWAYS or len(broken) > 0
    )


def _has_moved(panel: Panel, series: np.ndarray) -> bool:
    """Two of its quarters differ beyond their noise, and by enough to see."""
    quarters = [part for part in np.array_split(series[:, 1], 4) if len(part)]
    if len(quarters) < 2:
        return False
    low, high = (pick(quarters, key=np.mean) for pick in (min, max))
    noise = math.sqrt(low.var() / len(low) + high.var() / len(high))
    visible = 0.05 if panel.share else 0.1 * min(abs(low.mean()), abs(high.mean()))
    return bool(
        high.mean() - low.mean() > max(4 * noise, 0 if panel.column.startswith("reward") else visible)
    )


def scale(axes: "Axes", panel: Panel, values: np.ndarray) -> None:
    from matplotlib.ticker import MaxNLocator

    values = values.clip(-LARGEST, LARGEST)
    if panel.share or not len(values):
        values = np.append(values, [0, 1])
    low, high = values.min(), values.max()
    if not panel.column.startswith("reward"):
        low = min(low, 0.0)
    # One spike would flatten everything else.
    if np.abs(values).max() > 100 * max(np.median(np.abs(values)), 1):
        axes.set_yscale("symlog", linthresh=1)
        axes.locator_params(axis="y", numticks=5)
        axes.minorticks_off()
    else:
        axes.set_yscale("linear")
        axes.yaxis.set_major_locator(MaxNLocator(5, steps=[1, 2, 5, 10]))
    axes.set_ylim(axes.yaxis.get_major_locator().nonsingular(low, high))
    axes.yaxis.set_major_formatter(lambda value, _: panel.label(value))


def draw_series(axes: "Axes", series: np.ndarray, colour: str) -> None:
    """A long series is each stretch's mean, in a band for its range, so that thinning hides no spike."""
    steps, values = series.T
    marker = "o" if len(values) <= SMOOTH_FROM / 2 else ""
    if len(values) > SMOOTH_FROM:
        count = min(MAX_POINTS, max(SMOOTH_FROM, len(values) // 5))
        stretches = np.array_split(values, count)
        steps = np.array([stretch.mean() for stretch in np.array_split(steps, count)])
        lows, values, highs = np.array([(s.min(), s.mean(), s.max()) for s in stretches]).T
        axes.fill_between(steps, lows, highs, color=colour, alpha=0.16, linewidth=0)
    axes.plot(steps, values, color=colour, marker=marker, markersize=3, clip_on=False)


def as_svg(axes: "Axes") -> Markup:
    from matplotlib.backends.backend_svg import FigureCanvasSVG

    output = io.StringIO()
    FigureCanvasSVG(axes.get_figure(root=True)).print_svg(output, metadata=_NO_METADATA)
    svg = output.getvalue()
    for name, stand_in in COLOURS.items():
        svg = svg.replace(stand_in, f"var(--{name})")
    # Every plot would give its groups the same ids.
    return Markup(re.sub(r'<g id="\w+"', "<g", svg[svg.index("<svg") :]))
