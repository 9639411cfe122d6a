"""The verdict, for a terminal."""

import re

from rich.console import Console
from rich.padding import Padding
from rich.text import Text

from rlhf.habits.habit import Habit
from rlhf.reports.diagnosis import Diagnosis

MAX_FINDINGS = 20
# Control codes other than tab and newline, marks that reorder text, and halves of a surrogate pair.
_UNPRINTABLE = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")


def printable(text: str) -> str:
    """Spells out control characters, ANSI escapes among them. Rich's markup is left as it is."""
    return _UNPRINTABLE.sub(lambda match: match[0].encode("unicode_escape").decode("ascii"), text)


def print_verdict(diagnosis: Diagnosis, console: Console) -> None:
    # A Text is never parsed for markup or emoji codes.
    log, colour = diagnosis.log, diagnosis.tone
    verdict = (f"{diagnosis.verdict.capitalize()}. ", f"bold {colour}")
    console.print(Text.assemble(verdict, printable(diagnosis.summary)))
    console.print(Text(printable(f"{log.source}: {log.path}"), "dim"), soft_wrap=True)
    for habit in (log.evaluation or {}).get("habits", ()):
        console.print(Text(printable(f"Habit: {Habit.from_json(habit)}")))
    for finding in diagnosis.findings[:MAX_FINDINGS]:
        console.print()
        kind = (printable(finding.kind), f"bold {colour}")
        console.print(Text.assemble(kind, f" at {log.step_name} {finding.step}"))
        console.print(Padding.indent(Text(printable(finding.message)), 2))
    if (hidden := len(diagnosis.findings) - MAX_FINDINGS) > 0:
        console.print(Text(f"\n{hidden} more findings are listed by --json.", "dim"))
    if log.notes:
        console.print()
    for note in log.notes:
        console.print(Text(printable(note), "dim"))
