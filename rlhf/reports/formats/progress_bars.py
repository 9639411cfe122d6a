"""Progress bars that show a loss, as those of OpenRLHF's supervised stages and of Lightning do."""

import re
from collections.abc import Iterator

from rlhf.reports.diagnosis import Diagnosis
from rlhf.reports.dialects import BARS
from rlhf.reports.foreign import Entry, diagnose_entries
from rlhf.reports.log import LogFile, numbers

_BAR = re.compile(r"\| *(\d{1,15})/\d+ \[([^\[\]]*=[^\[\]]*)\]")
_FIELD = re.compile(r"[ ,]([\w/]+)=([-+\w.]+)")
_OF_AN_EVALUATION = re.compile(r"\s*(eval|valid|test)", re.IGNORECASE)


def diagnose_bars(file: LogFile) -> Diagnosis | None:
    return diagnose_entries(file.path, "progress bars", BARS, _entries(file))


def bar_figures(text: str) -> dict[str, float]:
    return numbers(dict(_FIELD.findall(text)))


def _entries(file: LogFile) -> Iterator[Entry]:
    """A bar may be drawn several times at one count, and the last has that step's figures."""
    held: Entry | None = None
    for line in file.lines():
        if (bar := _BAR.search(line)) and not _OF_AN_EVALUATION.match(line):
            entry = Entry(bar_figures(bar[2]), [int(bar[1])])
            if held and held.steps != entry.steps:
                yield held
            held = entry
    if held:
        yield held
