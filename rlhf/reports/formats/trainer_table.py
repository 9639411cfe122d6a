"""The table that Unsloth and `transformers.Trainer` show in a notebook, as it comes out when copied."""

import re
from collections.abc import Iterator

from rlhf.reports.diagnosis import Diagnosis
from rlhf.reports.dialects import TRL
from rlhf.reports.foreign import Entry, diagnose_entries
from rlhf.reports.log import LogFile, numbers

_HEADER = re.compile(r"[\s|]*Step[\s|,]+Training Loss")
_ROW = re.compile(r"[\s|]*\d+[\s|,]+(?:[-\d]|nan|inf|No [Ll]og)")
_ONE_WORD = {
    "Training Loss": "loss",
    "Validation Loss": "eval_loss",
    " / ": "/",
    "No log": "-",
    "No Log": "-",
}


def diagnose_table(file: LogFile) -> Diagnosis | None:
    notes: list[str] = []
    return diagnose_entries(file.path, "{} table", TRL, _entries(file, notes), notes)


def _entries(file: LogFile, notes: list[str]) -> Iterator[Entry]:
    names: list[str] = []
    misfits = 0
    for line in file.lines():
        if _HEADER.match(line):
            names = _cells(line)
        elif names and _ROW.match(line):
            if len(cells := _cells(line)) == len(names):
                values = numbers(dict(zip(names, cells, strict=True)))
                yield Entry(values, [values.get("Step")])
            else:
                misfits += 1
    if misfits:
        notes.append(f"{misfits:,} row(s) were left out, because their cells do not match the header's.")


def _cells(line: str) -> list[str]:
    """Parted by tabs, by Markdown's bars, by commas, or else by spaces."""
    for phrase, word in _ONE_WORD.items():
        line = line.replace(phrase, word)
    separator = next((mark for mark in "|\t," if mark in line), None)
    return [cell.strip() for cell in line.strip().strip("|").split(separator)]
