"""Rows from CSV and TSV files as spreadsheets and people save them. Every cell stays text."""

import csv
import re
from collections.abc import Iterator, Sequence
from itertools import islice

from rlhf.core.decoding import TextFile
from rlhf.core.errors import InputError
from rlhf.data import limits
from rlhf.data.rows import Notes, Row
from rlhf.data.table_header import WHOLE_LINE, Header, find_header

_TOTAL = re.compile(r"(grand )?totals?:?|sum:?", re.IGNORECASE)
_UNIT = re.compile(r"[(\[][^()\[\]]{0,12}[)\]]")


def table_rows(file: TextFile, wanted: Sequence[str], notes: Notes) -> Iterator[Row]:
    """`wanted` holds the column names by which the header is told from a title above it."""
    csv.field_size_limit(max(csv.field_size_limit(), limits.MAX_ROW_CHARACTERS))
    header = find_header(file, wanted, notes)
    if header is None:
        return
    names = header.names
    _refuse_repeated_names(names, file.place(header.line))
    for line, cells in _data_records(file, header, notes):
        if any(cell.strip() for cell in cells[len(names) :]):
            raise InputError(
                f"{file.place(line)}: the row has {len(cells)} cells, but the header names {len(names)}. "
                f"Put quotes around text that holds {header.delimiter!r}, or name every column."
            )
        if len(cells) < len(names):
            notes.count("Read the missing last cells of {rows} as empty", file.place(line))
            cells += [""] * (len(names) - len(cells))
        yield Row(file.place(line), {name: cell for name, cell in zip(names, cells, strict=False) if name})


def _refuse_repeated_names(names: list[str], place: str) -> None:
    for name in filter(None, names):
        if names.count(name) > 1:
            raise InputError(f"{place}: two columns are named '{name}'. Rename one of them.")


def _data_records(file: TextFile, header: Header, notes: Notes) -> Iterator[tuple[int, list[str]]]:
    names = header.names
    records = _records(file, header, _has_quoting(file, header, notes))
    record, is_first = next(records, None), True
    while record:
        following = next(records, None)
        line, cells = record
        if cells == header.cells:
            notes.count("Left out {rows} repeating the header", file.place(line))
        elif len(names) > 1 and is_first and all(_UNIT.fullmatch(c.strip()) for c in cells if c.strip()):
            notes.count("Left out {rows} of units", file.place(line))
        elif len(names) > 1 and not following and _is_totals(cells):
            notes.count("Left out {rows} of totals", file.place(line))
        else:
            yield record
        record, is_first = following, False


def _is_totals(cells: list[str]) -> bool:
    label, *figures = (cell.strip() for cell in cells if cell.strip())
    return bool(_TOTAL.fullmatch(label)) and not any(c.isalpha() for figure in figures for c in figure)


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


def _records(file: TextFile, header: Header, quoting: bool) -> Iterator[tuple[int, list[str]]]:
    """The rows below the header that are not blank, each with the line it starts on."""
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
