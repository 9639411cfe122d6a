"""Rows from one local file, in whichever format it is."""

import csv
import json
from collections.abc import Iterator, Sequence
from itertools import islice
from pathlib import Path

from rlhf.config.data import SourceConfig
from rlhf.core.decoding import UNICODE, TextFile, open_bytes
from rlhf.core.errors import InputError, first_line
from rlhf.data.columns import plain_name
from rlhf.data.json_rows import json_rows
from rlhf.data.limits import check_row_size
from rlhf.data.rows import Notes, Row
from rlhf.data.table_rows import table_rows

_FORMATS = {
    **dict.fromkeys((".json", ".jsonl", ".ndjson"), "json"),
    **dict.fromkeys((".csv", ".tsv", ".tab"), "table"),
    **dict.fromkeys((".txt", ".text"), "text"),
    **dict.fromkeys((".parquet", ".pq"), "parquet"),
}
_COMPRESSED = (".gz", ".bz2", ".xz")
_LINES_TO_RECOGNISE = 20
_WORKBOOKS = (b"PK\x03\x04", b"\xd0\xcf\x11\xe0")


def named_format(path: Path) -> str | None:
    name = Path(path.stem) if path.suffix.lower() in _COMPRESSED else path
    return _FORMATS.get(name.suffix.lower())


def file_rows(path: Path, wanted: Sequence[str], source: SourceConfig, notes: Notes) -> Iterator[Row]:
    """`wanted` names the columns looked for. A line of plain text comes as a row with the first of them."""
    with open_bytes(path) as raw:
        head = raw.read(5)
    if head == b"PAR1\x15" or named_format(path) == "parquet":
        return _parquet_rows(path)
    if head.startswith(_WORKBOOKS):
        from rlhf.data.workbook_rows import workbook_rows  # its library is rare on clusters

        return workbook_rows(path, wanted, source.split, notes)
    file = _text_file(path, source.encoding, notes)
    kind = named_format(path)
    if kind not in ("json", "table"):
        kind = _format_of_content(file, wanted)
    if kind == "json":
        return json_rows(file)
    if kind == "table":
        return table_rows(file, wanted, notes)
    return _line_rows(file, wanted[0])


def _text_file(path: Path, encoding: str | None, notes: Notes) -> TextFile:
    file = TextFile(path, encoding)
    opening = "".join(islice(file.lines(), 20))
    if opening.count("\0") > max(4, len(opening) / 100):
        raise InputError(f"{path} is not text. Save it as JSONL, JSON, CSV, TSV, Parquet or plain text.")
    # Plain ASCII with a stray control code is given a code page's name too, and needs no note.
    accented = (word for line in file.lines() for word in line.split(" ") if not word.isascii())
    if file.encoding not in (encoding, *UNICODE) and (example := next(accented, None)):
        notes.add(
            f"{path} is not UTF-8 and was read as {file.encoding}. "
            f"If {example.strip()[:40]!r} looks wrong, set data.encoding."
        )
    return file


def _format_of_content(file: TextFile, wanted: Sequence[str]) -> str:
    """A .txt file may be JSON, or a table: that is the name Excel gives its tab-separated export."""
    lines = list(islice((line for line in file.lines() if line.strip()), _LINES_TO_RECOGNISE))
    first = lines[0].strip() if lines else ""
    if first in ("[", "{", "[{") or _is_json_rows(first):
        return "json"
    delimiter = max("\t,;", key=first.count)
    cells = first.split(delimiter)
    if not any(plain_name(cell.strip(' "')) in wanted for cell in cells):
        return "text"
    is_unspaced = all(cell == cell.strip() for cell in cells)
    if "\t" in first or (is_unspaced and all(len(cell.split()) <= 1 for cell in cells)):
        return "table"
    # A sentence may hold a column's name between commas, but the lines below it would not have as many.
    rows = list(csv.reader((line[:5000] for line in lines), delimiter=delimiter, skipinitialspace=True))
    as_wide = sum(len(row) == len(cells) for row in rows[1:])
    return "table" if as_wide >= (1 if is_unspaced else 2) and 2 * as_wide >= len(rows) - 1 else "text"


def _is_json_rows(line: str) -> bool:
    try:
        return isinstance(json.loads(line), dict | list)
    except (ValueError, RecursionError):
        return False


def _line_rows(file: TextFile, column: str) -> Iterator[Row]:
    for number, line in enumerate(file.lines(), 1):
        check_row_size(len(line), file.place(number))
        if line.strip():
            yield Row(file.place(number), {column: line.removesuffix("\n")})


def _parquet_rows(path: Path) -> Iterator[Row]:
    import pyarrow
    import pyarrow.parquet

    try:
        with open_bytes(path) as raw:
            batches = pyarrow.parquet.ParquetFile(raw).iter_batches(1024, use_threads=False)
            for number, values in enumerate((row for batch in batches for row in batch.to_pylist()), 1):
                yield Row(f"{path}, row {number}", values)
    except pyarrow.ArrowException as error:
        raise InputError(f"Cannot read {path} as Parquet: {first_line(error)} Export it again.") from None
