"""The evaluation of an actor, as the loop reads it and as the closing message states it."""

import math
from typing import Any

from rlhf.core.estimate import Z_95, Estimate
from rlhf.loop.task import Evaluation
from rlhf.reports.outcome import gain_statement


def as_evaluation(report: dict[str, Any]) -> Evaluation:
    row = {"reward": report["actor"]["reward"], **{name: report[name] for name in ("gain", "win_rate", "kl")}}
    if second := report["second_opinion"]:
        row |= {"second_reward": second["actor"]["reward"], "second_gain": second["gain"]}
    return Evaluation(
        report,
        row,
        score=report["actor"]["reward"],
        gain=_gain(report),
        statement=gain_statement(report),
        second_gain=second and _gain(second),
        second_error=second and second["error"],
    )


def _gain(report: dict[str, Any]) -> Estimate | None:
    """In σ, or raw where the reference's scores have no spread."""
    name = "gain" if math.isfinite(report["gain"]) else "raw_gain"
    low, high = report[f"{name}_interval"]
    return Estimate(report[name], (high - low) / (2 * Z_95)) if report["answers"] else None
