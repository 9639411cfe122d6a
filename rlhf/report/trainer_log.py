"""Reads what `transformers.Trainer` prints, and its `trainer_state.json`."""

import json
import re
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path

from rlhf.report.log import Log, Row, numbers
from rlhf.report.text import read_lines

_RECORD = re.compile(r"\{[^{}]*\}")
# Printed dictionaries are neither JSON nor Python: nan is bare, and values may be quoted or wrapped.
_FIELD = re.compile(r"""['"]([\w/.-]+)['"]:\s*(?:[\w.]+\()?['"]?([-+\w.]+)""")
_PROGRESS = re.compile(r"\|\s*(\d+)/\d+ \[")


@dataclass
class _Entry:
    values: dict[str, float]
    bar_before: int | None = None
    bar_after: int | None = None


def read_trainer_output(path: Path) -> Log | None:
    entries: list[_Entry] = []
    bar = None
    for line in read_lines(path):
        if progress := _PROGRESS.search(line):
            bar = int(progress[1])
            if entries and entries[-1].bar_after is None:
                entries[-1].bar_after = bar
        if "loss" in line:
            entries += [_Entry(numbers(dict(_FIELD.findall(text))), bar) for text in _RECORD.findall(line)]
    return _log(path, "transformers.Trainer output", entries)


def read_trainer_state(path: Path) -> Log | None:
    lines = read_lines(path)
    first = next((line for line in lines if line.strip()), "")
    if not first.lstrip().startswith("{"):
        return None
    try:
        history = json.loads(first + "".join(lines)).get("log_history")
    except (ValueError, RecursionError):
        return None
    if not isinstance(history, list):
        return None
    entries = [_Entry(numbers(record)) for record in history if isinstance(record, dict)]
    return _log(path, "transformers.Trainer state", entries)


def _log(path: Path, source: str, entries: list[_Entry]) -> Log | None:
    entries = _with_losses(entries)
    if not entries:
        return None
    steps = _steps(entries)
    numbered = zip(steps or range(1, len(entries) + 1), entries, strict=True)
    rows = [Row(step, entry.values) for step, entry in numbered]
    return Log(path, source, rows, step_name="step" if steps else "log entry")


def _with_losses(entries: list[_Entry]) -> list[_Entry]:
    """One entry for each training loss, with the evaluation that followed it folded in."""
    kept: list[_Entry] = []
    for entry in entries:
        values = entry.values
        if "loss" in values:
            if "lr" in values:
                values.setdefault("learning_rate", values["lr"])
            kept.append(entry)
        elif "eval_loss" in values:
            if kept and _shares_step(kept[-1].values, values):
                kept[-1].values["eval_loss"] = values["eval_loss"]
            else:
                kept.append(entry)
    # A run shorter than `logging_steps` prints only its closing average.
    closing = [entry.values for entry in entries if "train_loss" in entry.values]
    return kept or [_Entry(values | {"loss": values["train_loss"]}) for values in closing]


def _shares_step(earlier: dict[str, float], evaluation: dict[str, float]) -> bool:
    return "eval_loss" not in earlier and earlier.get("step") == evaluation.get("step")


def _steps(entries: list[_Entry]) -> list[int] | None:
    """Printed lines hold no step, but a progress bar is drawn again right after each."""
    logged = [entry.values.get("step", entry.values.get("global_step")) for entry in entries]
    for candidate in (logged, [e.bar_after for e in entries], [e.bar_before for e in entries]):
        steps = [int(step) for step in candidate if step is not None and 0 <= step < 2**53]
        if len(steps) == len(entries) and all(a < b for a, b in pairwise(steps)):
            return steps
    return None
