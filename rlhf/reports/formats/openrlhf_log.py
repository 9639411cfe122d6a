"""OpenRLHF's output: a dictionary for each step or, in older releases, only its progress bars."""

import re
from collections.abc import Iterable, Iterator

from rlhf.reports.diagnosis import Diagnosis
from rlhf.reports.dialects import OPENRLHF
from rlhf.reports.foreign import Entry, diagnose_entries, printed_figures
from rlhf.reports.formats.progress_bars import bar_figures
from rlhf.reports.log import LogFile

_STEP = re.compile(r"Global step (\d{1,15}): (\{.*)")
_BAR = re.compile(r"Train epoch \[\d+/\d+\]:.*?\| *(\d{1,15})/\d+ \[(.*\b(?:glen|gen_len)=.*)\]")


def diagnose_output(file: LogFile) -> Diagnosis | None:
    steps = filter(None, map(_STEP.search, file.lines()))
    entries = (Entry(printed_figures(step[2]), [int(step[1])]) for step in steps)
    return diagnose_entries(file.path, "OpenRLHF log", OPENRLHF, entries)


def diagnose_bars(file: LogFile) -> Diagnosis | None:
    entries = (Entry(_mean(batches), []) for batches in _bars(file))
    return diagnose_entries(file.path, "OpenRLHF progress bars", OPENRLHF, entries)


def _bars(file: LogFile) -> Iterator[list[dict[str, float]]]:
    """A bar is one pass over a rollout, and is drawn again with each micro-batch's figures."""
    batches: dict[str, dict[str, float]] = {}
    done = 0
    for bar in filter(None, map(_BAR.search, file.lines())):
        if int(bar[1]) < done:
            yield list(batches.values())
            batches = {}
        done, fields = int(bar[1]), bar_figures(bar[2])
        batches[str(fields)] = fields
    if batches:
        yield list(batches.values())


def _mean(batches: Iterable[dict[str, float]]) -> dict[str, float]:
    columns: dict[str, list[float]] = {}
    for batch in batches:
        for name, value in batch.items():
            columns.setdefault(name, []).append(value)
    return {name: sum(values) / len(values) for name, values in columns.items()}
