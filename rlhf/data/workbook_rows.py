"""Rows from a sheet of an Excel or OpenDocument workbook. Every cell becomes text, as in a CSV file."""

import io
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from python_calamine import CalamineError, CalamineWorkbook, SheetTypeEnum, SheetVisibleEnum

from rlhf.core.decoding import open_bytes
from rlhf.core.errors import InputError, first_line
from rlhf.data.columns import plain_name
from rlhf.data.rows import Notes, Row
from rlhf.data.table_header import Header, find_header
from rlhf.data.table_rows import named_rows

Grid = list[list[str]]


def workbook_rows(path: Path, wanted: Sequence[str], split: str | None, notes: Notes) -> Iterator[Row]:
    sheets = _sheets(path, split)
    if not sheets:
        return
    name = _choose(sheets, wanted, split, path)
    if others := [repr(other) for other in sheets if other != name]:
        notes.add(f"{path}: read the sheet '{name}', and not {', '.join(others)}.")
    grid, label = sheets[name], f"{path}, sheet '{name}'"
    if header := _header(grid, label, wanted, notes):
        records = ((n, row) for n, row in enumerate(grid, 1) if n > header.line and "".join(row).strip())
        yield from named_rows(header, records, lambda number: f"{label}, row {number}", notes)


def _sheets(path: Path, split: str | None) -> dict[str, Grid]:
    """Those that hold something. A hidden one counts only where it is asked for."""
    with open_bytes(path) as raw:
        content = io.BytesIO(raw.read())
    try:
        book = CalamineWorkbook.from_filelike(content)
        grids = {
            sheet.name: book.get_sheet_by_name(sheet.name).to_python(skip_empty_area=False)
            for sheet in book.sheets_metadata
            if sheet.typ == SheetTypeEnum.WorkSheet
            and (sheet.visible == SheetVisibleEnum.Visible or sheet.name == split)
        }
    except CalamineError as error:
        raise InputError(
            f"Cannot read {path} as a workbook: {first_line(error).rstrip('.')}. Save it as CSV UTF-8 or as "
            "an .xlsx with no password; if it is a zip archive, unpack it."
        ) from None
    return {name: [list(map(_text, row)) for row in grid] for name, grid in grids.items() if grid}


def _text(cell: Any) -> str:
    if isinstance(cell, bool):
        return str(cell).upper()
    return f"{cell:.15g}" if isinstance(cell, float) else str(cell)  # Excel's own precision


def _header(grid: Grid, label: str, wanted: Sequence[str], notes: Notes) -> Header | None:
    lines = ("\t".join(" ".join(cell.replace('"', "").split()) for cell in row) for row in grid)
    header = find_header(lines, label, wanted, notes)
    return header and replace(header, delimiter=",", cells=grid[header.line - 1])


def _choose(sheets: dict[str, Grid], wanted: Sequence[str], split: str | None, path: Path) -> str:
    for name in sheets:
        if plain_name(name) == plain_name(split or "train"):
            return name
    headers = {name: _header(grid, name, wanted, Notes()) for name, grid in sheets.items()}
    fitting = [name for name, h in headers.items() if h and any(plain_name(n) in wanted for n in h.names)]
    if len(fitting) > 1:
        raise InputError(
            f"{path} has prompts in the sheets {', '.join(map(repr, fitting))}. Set data.split to one."
        )
    return (fitting or list(sheets))[0]
