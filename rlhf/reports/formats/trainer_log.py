"""What `transformers.Trainer` prints, and its `trainer_state.json`. TRL's trainers write the same."""

import json
import re
from collections.abc import Iterable, Iterator
from typing import Any

from rlhf.reports.diagnosis import Diagnosis
from rlhf.reports.dialects import TRL
from rlhf.reports.foreign import Entry, diagnose_entries, printed_figures
from rlhf.reports.log import LogFile, numbers

LONGEST_RECORD = 2**16

_STEP_NAMES = ("step", "global_step", "train/global_step", "global_step/max_steps")
_RECORD = re.compile(r"\{[^{}]*\}")
_OPEN_RECORD = re.compile(r"""\{['"][\w/]+['"]:[^{}]*$""")
_FIGURES = re.compile("loss|reward|scores")
_PROGRESS = re.compile(r"\|\s*(\d{1,15})/\d+ \[")
_HISTORY = re.compile(r'\s*\{.*?"log_history"\s*:\s*\[', re.DOTALL)
_COMMA = re.compile(r"[\s,]*")


def diagnose_output(file: LogFile) -> Diagnosis | None:
    return diagnose_entries(file.path, "{} output", TRL, _one_for_each_step(_printed(file)))


def diagnose_state(file: LogFile) -> Diagnosis | None:
    notes: list[str] = []
    records = (numbers(record) for record in _history(file, notes) if isinstance(record, dict))
    entries = (Entry(values, [_logged_step(values)]) for values in records)
    return diagnose_entries(file.path, "{} state", TRL, _one_for_each_step(entries), notes)


def _printed(file: LogFile) -> Iterator[Entry]:
    """Printed lines hold no step, but a progress bar is drawn again right after each."""
    latest: Entry | None = None
    bar, unclosed = None, ""
    for line in file.lines():
        if progress := _PROGRESS.search(line):
            bar = int(progress[1])
            if latest and latest.steps[1] is None:
                latest.steps[1] = bar
        text = unclosed + line
        for record in _RECORD.findall(text) if _FIGURES.search(text) else ():
            if latest:
                yield latest
            values = printed_figures(record)
            latest = Entry(values, [_logged_step(values), None, bar])
        wrapped = _OPEN_RECORD.match(text, max(0, text.rfind("{")))
        unclosed = wrapped[0] if wrapped and len(wrapped[0]) < LONGEST_RECORD else ""
    if latest:
        yield latest


def _history(file: LogFile, notes: list[str]) -> Iterator[Any]:
    """One record at a time: parsed whole, a state takes several times its size in memory."""
    blocks = file.blocks()
    text = next(blocks, "")
    if not (opening := _HISTORY.match(text)):
        return
    decoder, position = json.JSONDecoder(), opening.end()
    while True:
        if len(text) - position < LONGEST_RECORD and (block := next(blocks, "")):
            text, position = text[position:] + block, 0
        position = gap.end() if (gap := _COMMA.match(text, position)) else position
        if text.startswith("]", position):
            return
        try:
            record, position = decoder.raw_decode(text, position)
        except (ValueError, RecursionError):
            notes.append("The state is damaged or cut short, and was read only up to there.")
            return
        yield record


def _logged_step(values: dict[str, float]) -> float | None:
    """ms-swift logs `"global_step/max_steps": "3/180"`, of which the first number is read."""
    return next((values[name] for name in _STEP_NAMES if name in values), None)


def _of_evaluation(values: dict[str, float]) -> dict[str, float]:
    """Empty unless it has an evaluation's loss. Unsloth adds an evaluation's figures with no prefix."""
    evaluated = {name: value for name, value in values.items() if name.startswith("eval_")}
    return evaluated if any(name.endswith("_loss") for name in evaluated) else {}


def _one_for_each_step(entries: Iterable[Entry]) -> Iterator[Entry]:
    """Each training entry, with the evaluation that followed it folded in."""
    held: Entry | None = None
    closing: list[Entry] = []
    for entry in entries:
        values = entry.values
        if "train_loss" in values:
            closing.append(Entry({"loss": values["train_loss"]}, entry.steps))
            continue
        if "loss" not in values and (evaluated := _of_evaluation(values)):
            entry.values = evaluated
            if held and held.values.keys().isdisjoint(evaluated) and held.steps[0] == entry.steps[0]:
                held.values |= entry.values
                continue
        elif not any(map(_FIGURES.search, values)):
            continue
        if held:
            yield held
        held = entry
    # A run shorter than `logging_steps` prints only its closing average.
    yield from [held] if held else closing
