"""verl's console output: `step:3 - name:value - name:value`."""

import re

from rlhf.reports.diagnosis import Diagnosis
from rlhf.reports.dialects import VERL
from rlhf.reports.foreign import Entry, diagnose_entries
from rlhf.reports.log import LogFile, numbers

_STEP = re.compile(r"step:(\d{1,15})(?= - )")
_FIELD = re.compile(r" - ([^\s:]+):(?:[\w.]+\()?([-+\w.]+)")  # NumPy 2 prints np.float64(0.5)


def diagnose_output(file: LogFile) -> Diagnosis | None:
    entries = (
        Entry(numbers(dict(_FIELD.findall(line, step.end()))), [int(step[1])])
        for line in file.lines()
        if (step := _STEP.search(line))
    )
    return diagnose_entries(file.path, "verl log", VERL, entries)
