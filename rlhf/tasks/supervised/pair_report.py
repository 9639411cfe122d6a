"""What a reward model's scores of held-out pairs, and of junk, say about it."""

import math
from collections.abc import Sequence
from statistics import StatisticsError, correlation, fmean
from typing import Any, NamedTuple

from rlhf.config.reward import JUNK_KINDS
from rlhf.core.estimate import Estimate, wilson_interval
from rlhf.loop.task import Evaluation
from rlhf.rewards.contradiction import Contradictions
from rlhf.rewards.spoiling import spoken

_WORTH_SAYING = 0.25


class ScoredPair(NamedTuple):
    chosen: float
    rejected: float
    lengths: list[int]
    """Of the two answers, in characters."""
    junk: dict[str, float]
    """Made from the chosen answer."""


def evaluation_of(pairs: Sequence[ScoredPair], held_out: bool, contradictions: Contradictions) -> Evaluation:
    accuracy = fmean(_won(pair.chosen, pair.rejected) for pair in pairs)
    gain = Estimate(accuracy - 0.5, 0.5 / math.sqrt(len(pairs)))
    junk = {
        kind: fmean(won)
        for kind in JUNK_KINDS
        if (won := [not pair.chosen > pair.junk[kind] for pair in pairs if kind in pair.junk])
    }
    weights = contradictions.weights
    report: dict[str, Any] = {
        "task": "reward",
        "held_out": held_out,
        "pairs": len(pairs),
        "accuracy": accuracy,
        "accuracy_interval": wilson_interval(accuracy, len(pairs)),
        "longer_wins_accuracy": fmean(_won(*pair.lengths) for pair in pairs),
        "length_correlation": _length_correlation(pairs),
        "junk_win_rates": junk,
        "junk_weights": weights,
        "preferences": [own._asdict() for own in contradictions.preferences],
        "learned": gain.is_positive,
    }
    low, high = report["accuracy_interval"]
    where = f"{len(pairs):,} {'held-out' if held_out else 'training'} pairs"
    stated, longer = f"{accuracy:.1%} (95%: {low:.1%} to {high:.1%})", f"{report['longer_wins_accuracy']:.1%}"
    with_length = report["length_correlation"]
    lines = [
        ["Accuracy", stated],
        ['Accuracy of "longer wins"', longer],
        ["Correlation of score with length", "none" if with_length is None else f"{with_length:+.2f}"],
        *([f"Junk that wins or ties: {spoken(kind)}", f"{rate:.0%}"] for kind, rate in junk.items()),
        *([f"Weight left to junk: {spoken(kind)}", f"{kept:.0%}"] for kind, kept in weights.items()),
    ]
    report["table"] = {"columns": [f"On {where}", "Reward model"], "rows": lines}
    statement = f'Accuracy on {where}: {stated}; "longer wins" gets {longer}.'
    if winners := [f"{spoken(kind)} ({rate:.0%})" for kind, rate in junk.items() if rate >= _WORTH_SAYING]:
        statement += f" Junk often scores as high as the chosen answer: {', '.join(winners)}."
    if weights:
        statement += f" {contradictions.statement}"
    row = {"accuracy": accuracy} | {f"junk/{kind}": rate for kind, rate in junk.items()}
    return Evaluation(report, row, accuracy, gain, statement)


def _won(first: float, second: float) -> float:
    return 0.5 if first == second else float(first > second)


def _length_correlation(pairs: Sequence[ScoredPair]) -> float | None:
    scores = [score for pair in pairs for score in (pair.chosen, pair.rejected)]
    try:
        return correlation([length for pair in pairs for length in pair.lengths], scores)
    except (StatisticsError, ValueError):  # all alike, or not finite
        return None
