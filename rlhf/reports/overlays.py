"""The curves of several runs in one plot."""

from itertools import cycle

import numpy as np

from rlhf.reports.log import LARGEST, Log
from rlhf.reports.plots import (
    COLOURS,
    PANELS,
    Plot,
    as_svg,
    draw_series,
    drawing,
    new_axes,
    scale,
    span_steps,
)

RUN_COLOURS = ("blue", "orange", "green", "violet", "amber", "red", "quiet")
_COLUMNS = (
    "reward",
    "kl",
    "answer_tokens",
    "empty_share",
    "distinct_share",
    "cutoff_share",
    "entropy",
    "loss",
)


def draw_overlays(logs: list[Log]) -> list[Plot]:
    plots = []
    with drawing():
        for panel in (panel for panel in PANELS if panel.column in _COLUMNS):
            curves = [log.rows.series(panel.column) for log in logs]
            curves = [curve[np.isfinite(curve[:, 1])].clip(-LARGEST, LARGEST) for curve in curves]
            points = np.concatenate(curves)
            if not len(points):
                continue
            axes = new_axes()
            span_steps(axes, points[:, 0])
            scale(axes, panel, points[:, 1])
            for curve, colour in zip(curves, cycle(RUN_COLOURS)):
                draw_series(axes, curve, COLOURS[colour])
            key = {"scale": "logarithmic scale"} if axes.get_yscale() != "linear" else {}
            plots.append(Plot(panel.title, "", as_svg(axes), key))
    return plots
