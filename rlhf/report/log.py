"""A training log, whichever trainer wrote it."""

import math
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from pathlib import Path

from rlhf.core.decoding import TextFile
from rlhf.core.findings import Event

LARGEST = 1e100
"""Figures are cut to this size, so that arithmetic on them stays finite."""
_ANSI_CODE = re.compile(r"\x1b\[[0-?]*[ -/]*[@-~]")


class LogFile(TextFile):
    """A carriage return ends a line too, which parts progress bars from what was printed over them."""

    def __init__(self, path: Path) -> None:
        super().__init__(path, errors="replace")  # a live log may end in half a character

    def lines(self) -> Iterator[str]:
        return (_ANSI_CODE.sub("", line) for line in super().lines())


@dataclass(frozen=True)
class Row:
    step: int
    values: dict[str, float]
    """A figure that was not measured is absent; one logged as NaN is NaN."""


@dataclass(frozen=True)
class Sample:
    step: int
    prompt: str
    answer: str
    reward: float | None = None


@dataclass(frozen=True)
class Ending:
    status: str
    message: str
    exported_step: int | None


@dataclass(frozen=True)
class Log:
    path: Path
    source: str
    """The kind of log, in words."""
    rows: list[Row]
    step_name: str = "step"
    """What `Row.step` counts: not every log gives its steps."""
    samples: list[Sample] = field(default_factory=list)
    events: list[Event] = field(default_factory=list)
    reference: dict[str, float] = field(default_factory=dict)
    ending: Ending | None = None
    """None while one of our runs goes on, and for other trainers."""
    guarded: bool = False
    """Our guards watched the run, so `events` is their whole record."""
    kl_target: float | None = None
    notes: list[str] = field(default_factory=list)
    """What could not be read."""


def finite_values(rows: Iterable[Row], name: str) -> list[float]:
    """A column without its gaps, and no larger than `LARGEST`."""
    values = (row.values.get(name, math.nan) for row in rows)
    return [max(-LARGEST, min(value, LARGEST)) for value in values if math.isfinite(value)]


def number(value: object) -> float | None:
    """A logged figure, which may be quoted or spelled `nan`; None for anything else."""
    if not isinstance(value, int | float | str):
        return None
    try:
        return float(value)
    except (ValueError, OverflowError):
        return None


def numbers(record: dict[str, object]) -> dict[str, float]:
    return {name: figure for name, value in record.items() if (figure := number(value)) is not None}
