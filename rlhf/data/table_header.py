"""A table's header and delimiter, found below any title by the column names that are looked for."""

import csv
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import islice

from rlhf.data.columns import plain_name
from rlhf.data.rows import Notes

WHOLE_LINE = "\x1f"  # a table of one column has no delimiter, so commas in its cells need no quotes
_DELIMITERS = ",\t;|"
_SEARCH_LINES = 50


@dataclass(frozen=True)
class Header:
    line: int
    delimiter: str
    cells: list[str]
    is_spaced: bool
    """A space follows each delimiter, and is no part of the cell."""

    @property
    def names(self) -> list[str]:
        names = [cell.strip() for cell in self.cells]
        while names and not names[-1]:
            names.pop()
        return names


def find_header(table: Iterable[str], label: str, wanted: Sequence[str], notes: Notes) -> Header | None:
    """The first line stands in where no line has a wanted name, so that an error can list the columns."""
    lines = _opening_lines(table)
    if not lines:
        return None
    header = None
    for number, line in lines.items():
        for candidate in _readings(number, line):
            if _could_be_header(candidate, lines, wanted):
                if header is None or _is_title(header, candidate, lines):
                    header = candidate
                break
    first = min(lines)
    if header and header.line > first:
        notes.add(f"{label}: the header is on line {header.line}; the lines above it were skipped.")
    return header or _readings(first, lines[first])[0]


def _opening_lines(table: Iterable[str]) -> dict[int, str]:
    """The filled lines by number, up to the first cell of several lines, which might quote another table."""
    lines = {}
    for number, line in enumerate(islice(table, _SEARCH_LINES), 1):
        if line.strip(_DELIMITERS + ' "\n') and not line.strip('"').lower().startswith("sep="):
            lines[number] = line[:100_000]
        if lines and line.count('"') % 2:
            break
    return lines


def _reading(number: int, line: str, delimiter: str) -> Header:
    cells = next(csv.reader([line], delimiter=delimiter, skipinitialspace=True))
    return Header(number, delimiter, cells, is_spaced=f"{delimiter} " in line)


def _readings(number: int, line: str) -> list[Header]:
    """The line under each delimiter, the reading with the most cells first."""
    readings = (_reading(number, line, delimiter) for delimiter in WHOLE_LINE + _DELIMITERS)
    return sorted(readings, key=lambda reading: -len(reading.cells))


def _could_be_header(candidate: Header, lines: dict[int, str], wanted: Sequence[str]) -> bool:
    names = [plain_name(name) for name in candidate.names]
    above = lines.get(candidate.line - 1)
    if above is None or wanted[0] in names:
        return any(name in wanted for name in names)
    # A word such as "question" under a row just as wide is a cell of the table.
    width_above = sum(map(bool, _reading(0, above, candidate.delimiter).names))
    is_quoted_text = any('"' in name for name in names)
    return width_above < len(names) and not is_quoted_text and any(name in wanted for name in names)


def _is_title(earlier: Header, later: Header, lines: dict[int, str]) -> bool:
    """A title such as "Prompts" is no wider than the header, and next to it or set off by a blank line."""
    is_next = not any(earlier.line < number < later.line for number in lines)
    if len(later.names) > len(earlier.names):
        return is_next or later.line - 1 not in lines
    return is_next and len(earlier.names) == 1
