"""An evaluation in plain words. The terminal, the pages and the model card all say it from here."""

import math
from typing import Any, NamedTuple

from rlhf.habits.pricing import WORTH_NAMING

Evaluation = dict[str, Any]
"""As in result.json, where a figure that is not finite is None."""

UNIT = "standard deviations of the starting model's scores"
_SIDES = ("reference", "actor")
_READINGS = (
    ("Words in an answer", "words", ".1f"),
    ("Empty answers", "empty_share", ".0%"),
    ("Answers cut off by the length limit", "cutoff_share", ".0%"),
    ("Text that is said over again", "repeated_share", ".0%"),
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


def weights_of_step(step: int | None) -> str:
    """As result.json names an export that is no blend."""
    return f"weights of step {step}"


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
    changes = {
        name: " to ".join(_part(evaluation, side, name) for side in _SIDES) for name in parts_of(evaluation)
    }
    before, after = (shown(evaluation[side]["reward"], ".3f") for side in _SIDES)
    opening = f"The mean reward went from {before} to {after}"
    if len(changes) > 1:
        opening += f" ({', '.join(f'{name} from {change}' for name, change in changes.items())})"
    elif changes and evaluation["pass_or_fail"]:
        opening = "The reward '{}' went from {}".format(*changes.popitem())
    return (
        f"{opening}. Gain on {prompts_of(evaluation)}: {gain.mean:+.2f} "
        f"{gain.unit} (95% interval {gain.interval}, from {evaluation['answers']:,} answers)."
    )


def parts_of(evaluation: Evaluation) -> list[str]:
    """An older run, and a supervised one, has no parts."""
    return list(evaluation.get("actor", {}).get("rewards", ()))


def reward_rows(evaluation: Evaluation, label: str = "Reward") -> list[list[str]]:
    """Each part of the reward in its own units, before its weight, with its 95% interval."""
    return [
        [f"{label}: {name}", *(_part(evaluation, side, name, with_interval=True) for side in _SIDES)]
        for name in parts_of(evaluation)
    ]


def before_and_after(evaluation: Evaluation) -> Figures:
    if "table" in evaluation:  # a supervised task's
        return Figures(evaluation["table"]["columns"], evaluation["table"]["rows"])
    rows = []
    for label, by in (("reward", evaluation), ("second opinion", evaluation.get("second_opinion"))):
        rows += reward_rows(by or {}, label.capitalize())
        if by and len(parts_of(by)) != 1:
            rows.append([f"Mean {label}", *(shown(by[side]["reward"], ".3f") for side in _SIDES)])
    rows += [
        *_best_of_rows(evaluation),
        ["Beats the earlier answer (a tie is half)", "", shown(evaluation["win_rate"], ".0%")],
        ["Distance from the starting model (KL)", "", shown(evaluation["kl"], ".2f")],
    ]
    return Figures(
        [f"On {prompts_of(evaluation)}", "Before", "After"], rows + readings(evaluation.get("judge"))
    )


def habits_table(outcome: Evaluation) -> Figures | None:
    habits = outcome.get("habits") or []
    is_priced = any("gain_share" in habit for habit in habits)
    rows = [
        [
            habit["description"] + " (wanted)" * habit["wanted"],
            *(shown(habit[side], ".0%") for side in ("before", "after")),
            *([_bought(habit)] if is_priced else []),
        ]
        for habit in habits
    ]
    columns = [
        "Habit, as a share of answers",
        "Before",
        "After",
        *["Gain that it buys"] * is_priced,
    ]
    return Figures(columns, rows) if rows else None


def _bought(habit: dict[str, Any]) -> str:
    parts = [
        f"{name}: {share:.0%}" for name, share in habit["gain_shares"].items() if (share or 0) >= WORTH_NAMING
    ]
    return shown(habit["gain_share"], "z.0%") + f" ({', '.join(parts)})" * bool(parts)


def _part(evaluation: Evaluation, side: str, name: str, with_interval: bool = False) -> str:
    form = ".0%" if name in evaluation["pass_or_fail"] else ".3f"
    low, high = (shown(end, form) for end in evaluation[side]["reward_intervals"][name])
    return shown(evaluation[side]["rewards"][name], form) + f" ({low} to {high})" * with_interval


def _best_of_rows(evaluation: Evaluation) -> list[list[str]]:
    """For k of 1, 2, 4 and so on, and the most."""
    rates = evaluation["actor"].get("pass_at", {})
    series = {
        f"{name}: pass@": ([evaluation[side]["pass_at"][name] for side in _SIDES], ".0%") for name in rates
    }
    if "best_of" in evaluation["actor"] and (not rates or len(parts_of(evaluation)) > 1):
        series["Best reward of "] = [evaluation[side]["best_of"] for side in _SIDES], ".3f"
    return [
        [label + k, *(shown(by_k[k], form) for by_k in sides)]
        for label, (sides, form) in series.items()
        for k in sides[0]
        if int(k).bit_count() == 1 or int(k) == len(sides[0])
    ]


def readings(reading: dict[str, Any] | None) -> list[list[str]]:
    """The judge's figures for the reference and the actor."""
    return [
        [label, *(shown(reading[side][key], form) for side in _SIDES)]
        for label, key, form in _READINGS
        if reading and key in reading["actor"]
    ]
