"""An evaluation in plain words. The terminal, the pages and the model card all say it from here."""

import math
from typing import Any, NamedTuple

Evaluation = dict[str, Any]
"""As in result.json, where a figure that is not finite is None."""

UNIT = "standard deviations of the starting model's scores"
_SIDES = ("reference", "actor")
_READINGS = (
    ("Words in an answer", "words", ".1f"),
    ("Empty answers", "empty_share", ".0%"),
    ("Answers cut off by the length limit", "cutoff_share", ".0%"),
    ("Words that are not repeats", "distinct_share", ".0%"),
    ("Oddness to the starting model (surprise)", "surprise", "+.2f"),
    ("Fit to the prompt (relevance)", "relevance", ".1f"),
    ("Likeliest answers that loop", "greedy_loops", ".0%"),
    ("Likeliest answers that are all the same", "greedy_same", ".0%"),
)


class Figures(NamedTuple):
    columns: list[str]
    rows: list[list[str]]


class Gain(NamedTuple):
    mean: float
    low: float
    high: float
    unit: str

    @property
    def interval(self) -> str:
        return f"{shown(self.low, '+.2f')} to {shown(self.high, '+.2f')}"


def shown(figure: float | None, form: str) -> str:
    return format(figure, form) if _is_known(figure) else "–"


def _is_known(figure: float | None) -> bool:
    return figure is not None and math.isfinite(figure)


def gain_of(evaluation: Evaluation) -> Gain | None:
    """In the reward's own points where the starting model's scores have no spread."""
    for name, unit in (("gain", UNIT), ("raw_gain", "points of reward")):
        if _is_known(evaluation.get(name)):
            low, high = evaluation[f"{name}_interval"]
            return Gain(evaluation[name], low, high, unit)
    return None


def prompts_of(evaluation: Evaluation) -> str:
    if evaluation.get("data"):
        return "the given prompts"
    return "held-out prompts" if evaluation.get("held_out", True) else "training prompts"


def gain_statement(evaluation: Evaluation) -> str:
    if (gain := gain_of(evaluation)) is None:
        return "It learned nothing that can be measured: the reward scored none of the held-out answers."
    before, after = (shown(evaluation[side]["reward"], ".3f") for side in _SIDES)
    return (
        f"The mean reward went from {before} to {after}. Gain on {prompts_of(evaluation)}: {gain.mean:+.2f} "
        f"{gain.unit} (95% interval {gain.interval}, from {evaluation['answers']:,} answers)."
    )


def before_and_after(evaluation: Evaluation) -> Figures:
    if "table" in evaluation:  # a supervised task's
        return Figures(evaluation["table"]["columns"], evaluation["table"]["rows"])
    scorers = (("Mean reward", evaluation), ("Mean second opinion", evaluation.get("second_opinion")))
    rows = [[label, *(shown(by[side]["reward"], ".3f") for side in _SIDES)] for label, by in scorers if by]
    rows += [
        ["Beats the earlier answer (a tie is half)", "", shown(evaluation["win_rate"], ".0%")],
        ["Distance from the starting model (KL)", "", shown(evaluation["kl"], ".2f")],
    ]
    return Figures(
        [f"On {prompts_of(evaluation)}", "Before", "After"], rows + readings(evaluation.get("judge"))
    )


def readings(reading: dict[str, Any] | None) -> list[list[str]]:
    """The judge's figures for the reference and the actor."""
    return [
        [label, *(shown(reading[side][key], form) for side in _SIDES)]
        for label, key, form in _READINGS
        if reading
    ]
