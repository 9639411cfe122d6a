"""Pre-training text as one long run of bytes that can be read from any offset."""

from collections.abc import Iterable, Iterator
from itertools import islice

import numpy as np
import pyarrow
import pyarrow.compute

from rlhf.config.data import SourceConfig
from rlhf.core.errors import InputError
from rlhf.data.columns import listing, plain_name
from rlhf.data.rows import Notes
from rlhf.data.sources import Source

_TEXT_NAMES = ("text", "content", "document", "prompt")


class Corpus:
    def __init__(self, config: SourceConfig) -> None:
        source = Source(config)
        wanted = (plain_name(config.column),) if config.column else _TEXT_NAMES
        self.notes = Notes()
        self._rows = (
            _file_texts(source, wanted, self.notes) if source.files else _dataset_texts(source, wanted)
        )
        sizes = pyarrow.compute.binary_length(self._rows).fill_null(0).to_numpy()
        self._ends = np.cumsum(sizes, dtype=np.int64)
        self.size = int(sizes.sum(dtype=np.int64))

    def read(self, offset: int, size: int) -> str:
        """About `size` bytes of text from the first word at `offset`, with each row on a new line."""
        text = bytearray()
        while len(text) < size and offset < self.size:
            row = int(np.searchsorted(self._ends, offset, side="right"))
            content = memoryview(self._rows[row].as_buffer())
            start = len(content) - (int(self._ends[row]) - offset)
            if start:  # back to the start of the word, if the script has words
                before = bytes(content[max(0, start - 24) : start])
                if b" " in before or start <= 24:
                    start -= len(before) - max(0, before.rfind(b" "))
            if text and not text.endswith(b"\n"):
                text += b"\n"
            text += content[start : start + size]
            offset = int(self._ends[row])
        return text.decode(errors="ignore")  # the ends may split a character


def _dataset_texts(source: Source, wanted: tuple[str, ...]) -> pyarrow.ChunkedArray:
    """Stays mapped from the disk, so a corpus may be larger than memory."""
    column = _text_column(source.dataset.column_names, wanted, source.label)
    texts = source.dataset.data.column(column)
    if texts.type not in (pyarrow.string(), pyarrow.large_string()):
        raise _not_text(source.label, column)
    return texts


def _file_texts(source: Source, wanted: tuple[str, ...], notes: Notes) -> pyarrow.ChunkedArray:
    def texts() -> Iterator[bytes]:
        for place, values in source.rows(wanted, notes):
            column = _text_column(values, wanted, place)
            if not isinstance(values[column], str | None):
                raise _not_text(place, column)
            yield (values[column] or "").encode(errors="ignore")

    stream, chunks = texts(), []
    while chunk := list(islice(stream, 10_000)):
        chunks.append(pyarrow.array(chunk, pyarrow.large_binary()))
    return pyarrow.chunked_array(chunks, pyarrow.large_binary())


def _text_column(columns: Iterable[str], wanted: tuple[str, ...], place: str) -> str:
    names = {plain_name(name): name for name in columns}
    for name in wanted:
        if name in names:
            return names[name]
    raise InputError(
        f"{place}: no column '{wanted[0]}'. The columns are {listing(names.values())}. "
        "Set pretrain.column to one."
    )


def _not_text(place: str, column: str) -> InputError:
    return InputError(f"{place}: the column '{column}' is not text. Set pretrain.column to one that is.")
