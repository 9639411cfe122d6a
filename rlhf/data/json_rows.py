"""Rows from JSON lines or a JSON document. The content decides which, as the two are often misnamed."""

import json
import re
from collections.abc import Iterator
from itertools import islice
from typing import Any

from rlhf.core.decoding import TextFile
from rlhf.core.errors import InputError
from rlhf.data.limits import MAX_DEPTH, check_depth, check_row_size
from rlhf.data.rows import Row

_BETWEEN_VALUES = re.compile(r"(?:[\s,]+|//[^\n]*)*")
_ENVELOPES = ("data", "rows", "records", "items", "examples", "prompts", "train")


class _RepeatedKey(ValueError):
    pass


def _object(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    values = dict(pairs)
    if len(values) < len(pairs):
        keys = [key for key, _ in pairs]
        raise _RepeatedKey(next(key for key in keys if keys.count(key) > 1))
    return values


_DECODER = json.JSONDecoder(object_pairs_hook=_object, strict=False)


def json_rows(file: TextFile) -> Iterator[Row]:
    for line, value in _line_values(file) if _is_json_lines(file) else _document_values(file):
        check_depth(value, file.place(line))
        if isinstance(value, dict):
            yield Row(file.place(line), value)
        elif value is None or isinstance(value, str | list):
            yield Row(file.place(line), {"prompt": value})
        else:
            raise InputError(f'{file.place(line)}: {value} is not a row. Write rows as {{"prompt": "..."}}.')


def _filled_lines(file: TextFile) -> Iterator[tuple[int, str]]:
    for number, line in enumerate(file.unfenced_lines(), 1):
        text = line.strip().removesuffix(",")
        if text and not text.startswith("//"):
            yield number, text


def _is_json_lines(file: TextFile) -> bool:
    head = list(islice(_filled_lines(file), 2))
    if len(head) < 2:
        return False
    try:
        json.loads(head[0][1])
    except (ValueError, RecursionError):
        return False
    return True


def _line_values(file: TextFile) -> Iterator[tuple[int, Any]]:
    for number, text in _filled_lines(file):
        position = 0
        while position < len(text):  # files joined without a final line end put two rows on one line
            value, end = _decode(file, text, position, number)
            check_row_size(end - position, file.place(number))
            yield number, value
            position = _next_value(text, end)


def _document_values(file: TextFile) -> Iterator[tuple[int, Any]]:
    """Decodes an array one item at a time, to know each item's line and hold only one in memory."""
    text = "".join(file.unfenced_lines())
    position = first = _next_value(text, 0)
    line, counted, in_array = 1, 0, False
    while position < len(text):
        line += text.count("\n", counted, position)
        counted = position
        if text[position] == ("]" if in_array else "["):
            in_array = not in_array
            position = _next_value(text, position + 1)
            continue
        value, end = _decode(file, text, position, line)
        following = _next_value(text, end)
        if position == first and following == len(text) and isinstance(value, dict):
            yield from ((line, row) for row in _rows_of_lone_object(value))
        else:
            check_row_size(end - position, file.place(line))
            yield line, value
        position = following
    if in_array:
        raise InputError(f"{file.place(line)}: the file ends before its closing ]. Export or copy it again.")


def _rows_of_lone_object(document: dict[str, Any]) -> list[Any]:
    """An object may be a table stored by column, an envelope around the rows, or a single row."""
    columns = list(document.values())
    if columns and all(isinstance(c, dict) and c and all(map(str.isdigit, c)) for c in columns):  # pandas
        return [{name: column.get(index) for name, column in document.items()} for index in columns[0]]
    flat = all(isinstance(c, list) and c and not isinstance(c[0], dict) for c in columns)
    if len(columns) > 1 and flat and len({len(column) for column in columns}) == 1:
        return [dict(zip(document, values, strict=True)) for values in zip(*columns, strict=True)]
    for name, value in document.items():
        if isinstance(value, list) and (name.lower() in _ENVELOPES or (flat and len(columns) == 1)):
            if "columns" in document:  # pandas again, with orient="split"
                return [dict(zip(document["columns"], row, strict=False)) for row in value]
            return value
    return [document]


def _next_value(text: str, position: int) -> int:
    gap = _BETWEEN_VALUES.match(text, position)
    return gap.end() if gap else position


def _decode(file: TextFile, text: str, position: int, line: int) -> tuple[Any, int]:
    try:
        return _DECODER.raw_decode(text, position)
    except json.JSONDecodeError as error:
        line += text.count("\n", position, error.pos)
        near = text[max(position, error.pos - 20) : error.pos + 20]
        cause = f"not valid JSON: {error.msg.removesuffix(' at')}, near {near!r}"
    except _RepeatedKey as error:
        cause = f"the key '{error}' appears twice"
    except (ValueError, RecursionError):
        cause = f"a value is too long to read, or nested deeper than the limit of {MAX_DEPTH} levels"
    raise InputError(f"{file.place(line)}: {cause}. Correct or remove that row.")
