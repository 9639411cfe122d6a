"""A training log, whichever trainer wrote it."""

import io
import math
import re
from array import array
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, overload

import numpy as np

from rlhf.core.decoding import TextFile, open_bytes
from rlhf.core.findings import Event
from rlhf.reports.live import Live
from rlhf.reports.outcome import weights_of_step

LARGEST = 1e100
"""Figures are cut to this size, so that arithmetic on them stays finite."""
_ANSI_CODE = re.compile(r"\x1b\[[0-?]*[ -/]*[@-~]")


class LogFile(TextFile):
    """A carriage return ends a line too, which parts progress bars from what was printed over them."""

    telling_bytes = 2**22
    longest_line = 2**22

    def __init__(self, path: Path) -> None:
        super().__init__(path, errors="replace")  # a live log may end in half a character
        if self.encoding == "ascii":  # so far
            self.encoding = "utf-8"

    def lines(self) -> Iterator[str]:
        return (_ANSI_CODE.sub("", line) for line in super().lines())

    def blocks(self) -> Iterator[str]:
        """For a format that may be all on one line."""
        with open_bytes(self.path) as file, io.TextIOWrapper(file, self.encoding, "replace") as text:
            yield from iter(lambda: text.read(2**20), "")


@dataclass(frozen=True)
class Row:
    step: int
    values: dict[str, float]
    """A figure that was not measured is absent; one logged as NaN is NaN."""


class Rows(Sequence[Row]):
    """Packed into arrays, since a log can hold millions. A row that is read from here is a copy."""

    def __init__(self, rows: Iterable[Row] = ()) -> None:
        self.steps = array("q")
        self._values = array("d")
        self._starts = array("I")
        self._layout_of_row = array("I")
        self._layouts: list[tuple[str, ...]] = []
        self._layout_numbers: dict[tuple[str, ...], int] = {}
        for row in rows:
            self.append(row)

    @property
    def names(self) -> set[str]:
        return {name for layout in self._layouts for name in layout}

    def append(self, row: Row) -> None:
        layout = tuple(row.values)
        if layout not in self._layout_numbers:
            self._layout_numbers[layout] = len(self._layouts)
            self._layouts.append(layout)
        self.steps.append(row.step)
        self._starts.append(len(self._values))
        self._layout_of_row.append(self._layout_numbers[layout])
        self._values.extend(row.values.values())

    def series(self, name: str) -> np.ndarray:
        """A step and a value for each row that has this figure."""
        places = np.array(
            [layout.index(name) if name in layout else -1 for layout in self._layouts], np.int32
        )
        offsets = places[np.asarray(self._layout_of_row)]
        has_it = offsets >= 0
        values = np.asarray(self._values)[np.asarray(self._starts)[has_it] + offsets[has_it]]
        return np.column_stack([np.asarray(self.steps)[has_it], values])

    def __len__(self) -> int:
        return len(self.steps)

    def __iter__(self) -> Iterator[Row]:
        values = iter(self._values)
        for step, layout in zip(self.steps, self._layout_of_row, strict=True):
            yield Row(step, dict(zip(self._layouts[layout], values, strict=False)))

    @overload
    def __getitem__(self, index: int) -> Row: ...
    @overload
    def __getitem__(self, index: slice) -> list[Row]: ...
    def __getitem__(self, index: int | slice) -> Row | list[Row]:
        if isinstance(index, slice):
            return [self[place] for place in range(len(self))[index]]
        start, names = self._starts[index], self._layouts[self._layout_of_row[index]]
        return Row(self.steps[index], dict(zip(names, self._values[start : start + len(names)], strict=True)))


@dataclass(frozen=True)
class Sample:
    step: int
    prompt: str
    answer: str
    reward: float | None = None
    columns: dict[str, Any] = field(default_factory=dict)


@dataclass(frozen=True)
class Ending:
    status: str
    message: str
    exported_step: int | None
    warnings: tuple[str, ...] = ()
    """The kinds of those about the export."""
    learned: bool | None = None
    exported: str = ""
    """Which weights those are, in words."""

    @property
    def is_blend(self) -> bool:
        return self.exported not in ("", weights_of_step(self.exported_step))


@dataclass(frozen=True)
class Log:
    path: Path
    source: str
    """The kind of log, in words."""
    rows: Rows
    step_name: str = "step"
    """What `Row.step` counts: not every log gives its steps."""
    samples: list[Sample] = field(default_factory=list)
    events: list[Event] = field(default_factory=list)
    reference: dict[str, float] = field(default_factory=dict)
    ending: Ending | None = None
    """None while one of our runs goes on, and for other trainers."""
    guarded: bool = False
    """Our guards watched the run, so `events` is their whole record."""
    evaluation: dict[str, Any] | None = None
    """Of the exported model, as the run stored it."""
    settings: dict[str, Any] = field(default_factory=dict)
    live: Live | None = None
    stall: str = ""
    """Why a run that has not ended is not going on."""
    notes: list[str] = field(default_factory=list)
    """What could not be read."""
    unjudged: str = ""
    """Why no finding would not mean a healthy run."""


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
