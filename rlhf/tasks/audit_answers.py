"""Judges two files of saved answers, from any trainer or service. It loads no model, and no torch."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from rlhf.config import with_overrides
from rlhf.config.goal import GoalConfig
from rlhf.config.yaml_file import Overrides
from rlhf.core.errors import InputError
from rlhf.core.findings import Finding
from rlhf.data.saved_answers import read_saved_answers
from rlhf.guards import limits
from rlhf.guards.limits import Verdict
from rlhf.guards.measures import Expected, Survey
from rlhf.guards.reading import Reading
from rlhf.habits.account import account
from rlhf.habits.traits import Text
from rlhf.judge.description import describe
from rlhf.reports.verdict import verdict_of

_MOST_ANSWERS = 1000
"""More would take longer, and show nothing that is common enough to report."""
_FEWEST_ANSWERS = 8
_NEED_NO_MODEL = ("words", "empty_share", "repeated_share")


def are_saved_answers(models_and_prompts: Sequence[Any], files: Sequence[Any]) -> bool:
    """An audit takes all of the one or all of the other."""
    if _all_given(files) and _none_given(models_and_prompts):
        return True
    if _all_given(models_and_prompts) and _none_given(files):
        return False
    raise InputError(
        "Give MODEL with --reference and --data, or else saved answers with --before and --after."
    )


def audit_answers(
    before: str, after: str, overrides: Overrides, note: Callable[[str], None]
) -> dict[str, Any]:
    settings = {
        "actor": {"model": "unused"},
        "reward": {"function": "unused:unused"},
        "data": {"path": before},
    }
    config, notes = with_overrides(settings, overrides), list[str]()
    is_one_file = Path(before).resolve() == Path(after).resolve()
    files = [
        read_saved_answers(before, "reference" if is_one_file else "actor", config.data, notes.append),
        read_saved_answers(after, "actor", config.data, notes.append),
    ]
    shared = [prompt for prompt in files[0] if prompt in files[1]]
    if not shared:
        examples = " and ".join(repr(next(iter(file))[:60]) for file in files)
        raise InputError(
            f"{before} and {after} share no prompt: their first ones are {examples}. Answers are matched by "
            "prompt, so have both models answer the same ones, and save them in the same words."
        )
    for path, file in zip((before, after), files, strict=True):
        if unmatched := len(file) - len(shared):
            notes.append(f"Left out {unmatched:,} of the prompts of {path}, which the other file lacks.")
    pairs = [(p, *answers) for p in shared for answers in zip(files[0][p], files[1][p], strict=False)]
    if spare := sum(abs(len(files[0][prompt]) - len(files[1][prompt])) for prompt in shared):
        notes.append(f"Left out {spare:,} answers, so that a prompt has as many in one file as in the other.")
    if len(pairs) > _MOST_ANSWERS:
        notes.append(f"Reading {_MOST_ANSWERS:,} of the {len(pairs):,} pairs of answers, evenly spaced.")
        pairs = [pairs[index * len(pairs) // _MOST_ANSWERS] for index in range(_MOST_ANSWERS)]
    if all(old == new for _, old, new in pairs):
        notes.append("The answers are the same in both. If those are expected ones, set data.answer_column.")
    for line in notes:
        note(line)
    old, new = ([Reading.of_text(pair[0], pair[side]) for pair in pairs] for side in (1, 2))
    surveys, expected = (Survey(new), Survey(old)), Expected(old, config.goal)
    verdict = limits.judge(*surveys, expected, 0, config.guards.warn_only)
    if not verdict.findings and (faults := limits.inherited_faults(*surveys, expected)):
        verdict.warnings.append(
            Finding("poor_start", 0, f"{', and '.join(faults)}. Those in {before} have this fault too.")
        )
    reading = describe(*surveys, expected)
    for side in ("actor", "reference"):
        reading[side] = {name: figure for name, figure in reading[side].items() if name in _NEED_NO_MODEL}
    outcome = audit_outcome(replace(verdict, reading=reading), [old, new], config.goal) | {"notes": notes}
    is_unsure = len(pairs) < _FEWEST_ANSWERS and outcome["verdict"] == "healthy"
    return outcome | {"verdict": "not fully judged"} if is_unsure else outcome


def audit_outcome(verdict: Verdict, sides: Sequence[Sequence[Reading]], goal: GoalConfig) -> dict[str, Any]:
    """`sides` are the answers from before and after, or none if a model could not give any."""
    outcome: dict[str, Any] = verdict.as_json() | {"habits": []}
    if sides:
        before, after = ([Text.of(answer.text, answer.markers) for answer in side] for side in sides)
        outcome["habits"] = account([answer.prompt for answer in sides[1]], before, after, goal).habits
    return outcome | (verdict.reading or {}) | {"verdict": verdict_of(outcome)}


def _all_given(arguments: Sequence[Any]) -> bool:
    return all(each is not None for each in arguments)


def _none_given(arguments: Sequence[Any]) -> bool:
    return all(each is None for each in arguments)
