"""Rows from CSV and TSV files as spreadsheets and people save them. Every cell stays text."""

import csv
import re
from collections.abc import Callable, Iterator, Sequence
from itertools import islice

from rlhf.core.decoding import TextFile
from rlhf.core.errors import InputError
from rlhf.data import limits
from rlhf.data.rows import Notes, Row
from rlhf.data.table_header import WHOLE_LINE, Header, find_header

_TOTAL = re.compile(r"(grand )?totals?:?|sum:?", re.IGNORECASE)
_UNIT = re.compile(r"[(\[][^()\[\]]{0,12}[)\]]")

Records = Iterator[tuple[int, list[str]]]
"""The rows below a header that are not blank, each with the line it starts on."""


def table_rows(file: TextFile, wanted: Sequence[str], notes: Notes) -> Iterator[Row]:
    """`wanted` holds the column names by which the header is told from a title above it."""
    csv.field_size_limit(max(csv.field_size_limit(), limits.MAX_ROW_CHARACTERS))
    if header := find_header(file.unfenced_lines(), str(file.path), wanted, notes):
        records = _records(file, header, _has_quoting(file, header, notes))
        yield from named_rows(header, _without_stray_quotes(records, header, file, notes), file.place, notes)


def named_rows(header: Header, records: Records, place: Callable[[int], str], notes: Notes) -> Iterator[Row]:
    names = header.names
    _refuse_repeated_names(names, place(header.line))
    for line, cells in _data_records(header, records, place, notes):
        if any(cell.strip() for cell in cells[len(names) :]):
            raise InputError(
                f"{place(line)}: the row has {len(cells)} cells, but the header names {len(names)}. "
                f"Put quotes around text that holds {header.delimiter!r}, or name every column."
            )
        if len(cells) < len(names):
            notes.count("Read the missing last cells of {rows} as empty", place(line))
            cells += [""] * (len(names) - len(cells))
        yield Row(place(line), {name: cell for name, cell in zip(names, cells, strict=False) if name})


def _refuse_repeated_names(names: list[str], place: str) -> None:
    for name in filter(None, names):
        if names.count(name) > 1:
            raise InputError(f"{place}: two columns are named '{name}'. Rename one of them.")


def _data_records(header: Header, records: Records, place: Callable[[int], str], notes: Notes) -> Records:
    names = header.names
    record, is_first = next(records, None), True
    while record:
        following = next(records, None)
        line, cells = record
        if cells == header.cells:
            notes.count("Left out {rows} repeating the header", place(line))
        elif len(names) > 1 and is_first and all(_UNIT.fullmatch(c.strip()) for c in cells if c.strip()):
            notes.count("Left out {rows} of units", place(line))
        elif len(names) > 1 and not following and _is_totals(cells):
            notes.count("Left out {rows} of totals", place(line))
        else:
            yield record
        record, is_first = following, False


def _is_totals(cells: list[str]) -> bool:
    label, *figures = (cell.strip() for cell in cells if cell.strip())
    return bool(_TOTAL.fullmatch(label)) and not any(c.isalpha() for figure in figures for c in figure)


def _without_stray_quotes(records: Records, header: Header, file: TextFile, notes: Notes) -> Records:
    """A quote that starts a cell, and one that ends a cell further down, make one row of all between."""
    width = len(header.cells)
    for line, cells in records:
        if width > 1 and any("\n" in cell for cell in cells):
            rows = [text.split(header.delimiter) for text in header.delimiter.join(cells).split("\n")]
            if all(len(row) == width and row[0].strip() for row in rows):
                if header.delimiter == "\t":
                    raise InputError(
                        f"{file.place(line)}: a quotation mark opens a cell that runs on to line "
                        f"{line + len(rows) - 1}, though each of those lines looks like a row. Remove the "
                        "quote, or save the table as CSV or as a workbook."
                    )
                # Prose has commas, so here it may well be one cell.
                event = "In {rows}, a quotation mark joins lines that look like rows of their own"
                notes.count(event, file.place(line))
        yield line, cells


def _has_quoting(file: TextFile, header: Header, notes: Notes) -> bool:
    """TSV and one-column files are often written with no quoting, so a cell may start with a real quote."""
    if header.delimiter not in ("\t", WHOLE_LINE):
        return True
    try:
        for _ in _records(file, header, quoting=True):
            pass
    except InputError as error:
        if "expected after" in str(error.__context__):
            notes.add(f"{file.path} does not quote its cells, so quotation marks were kept as text.")
            return False
    return True


def _records(file: TextFile, header: Header, quoting: bool) -> Records:
    reader = csv.reader(
        islice(file.unfenced_lines(), header.line, None),
        delimiter=header.delimiter,
        quoting=csv.QUOTE_MINIMAL if quoting else csv.QUOTE_NONE,
        skipinitialspace=header.is_spaced,
        strict=True,
    )
    line = header.line + 1
    try:
        for cells in reader:
            if any(cell.strip() for cell in cells):
                yield line, cells
            line = header.line + reader.line_num + 1
    except csv.Error as error:
        if "field limit" in str(error):
            limits.check_row_size(limits.MAX_ROW_CHARACTERS + 1, file.place(line))
        raise InputError(
            f"{file.place(line)}: a quoted cell is not closed where the cell ends. "
            'Close the quote, and write a quotation mark inside a cell as "".'
        ) from None
