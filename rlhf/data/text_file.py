"""A file's lines, whatever its compression, encoding and line ends."""

import bz2
import codecs
import gzip
import io
import lzma
import re
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, BinaryIO

from rlhf.data import limits
from rlhf.data.encodings import legacy_encoding, marked_encoding
from rlhf.data.rows import Notes
from rlhf.errors import InputError, first_line

_PACKED: dict[bytes, Any] = {rb"\x1f\x8b": gzip.open, rb"BZh\d1AY": bz2.open, rb"\xfd7zXZ": lzma.open}
_WORKBOOKS = (b"PK\x03\x04", b"\xd0\xcf\x11\xe0")
_CHUNK_BYTES = 2**20
_FENCE = re.compile(r"```\w*\s*")


@contextmanager
def open_bytes(path: Path) -> Iterator[BinaryIO]:
    """The file's content, unpacked if it is compressed."""
    try:
        with path.open("rb") as file:
            head = file.read(8)
        opener = next((opener for magic, opener in _PACKED.items() if re.match(magic, head)), open)
        with opener(path, "rb") as file:
            yield file
    except (OSError, EOFError, zlib.error, lzma.LZMAError) as error:
        cause = getattr(error, "strerror", None) or first_line(error)
        raise InputError(f"Cannot read {path}: {cause}. Check its permissions, or copy it again.") from None


class TextFile:
    """A file that is known to decode from end to end."""

    def __init__(self, path: Path, encoding: str | None, notes: Notes) -> None:
        self.path = path
        with open_bytes(path) as file:
            head = file.read(4096)
        self._check_size(path.stat().st_size)
        if head.startswith(_WORKBOOKS):
            raise InputError(f"{path} is a workbook or a zip archive. Save it as CSV UTF-8, or unpack it.")
        stated = marked_encoding(head) or encoding
        if not stated and head.count(0) > max(4, len(head) / 100):
            raise InputError(f"{path} is not text. Save it as JSONL, JSON, CSV, TSV, Parquet or plain text.")
        self._encoding = stated or "utf-8"
        bad_line = self._first_undecodable_line(self._encoding)
        if bad_line and (stated or not self._adopt_code_page(notes)):
            raise InputError(
                f"{path}, line {bad_line}: not valid {self._encoding} text. Save the file as UTF-8, "
                "or name its encoding in data.encoding, such as cp1251 or shift_jis."
            )

    def lines(self) -> Iterator[str]:
        """Each line, ending in `\\n` however it ended in the file."""
        with open_bytes(self.path) as file, io.TextIOWrapper(file, self._encoding) as text:
            for line in text:
                yield line.removeprefix("\ufeff")  # files joined end to end hold several marks

    def unfenced_lines(self) -> Iterator[str]:
        """The lines, with a Markdown code fence around them blanked."""
        lines = self.lines()
        first = next(lines, "")
        if not _FENCE.fullmatch(first):
            yield first
            yield from lines
            return
        inner = "".join(lines).rstrip().removesuffix("```")
        yield from io.StringIO(f"\n{inner}")

    def place(self, line: int) -> str:
        return f"{self.path}, line {line}"

    def check_row_size(self, characters: int, line: int) -> None:
        if characters > limits.MAX_ROW_CHARACTERS:
            raise InputError(
                f"{self.place(line)}: the row is longer than the limit of "
                f"{limits.MAX_ROW_CHARACTERS:,} characters. Split it or remove it."
            )

    def _adopt_code_page(self, notes: Notes) -> bool:
        with open_bytes(self.path) as file:
            code_page = legacy_encoding(file)
        if code_page is None or self._first_undecodable_line(code_page):
            return False
        self._encoding = code_page
        example = next(word for line in self.lines() for word in line.split(" ") if not word.isascii())
        notes.add(
            f"{self.path} is not UTF-8 and was read as {code_page}. "
            f"If {example.strip()[:40]!r} looks wrong, set data.encoding."
        )
        return True

    def _first_undecodable_line(self, encoding: str) -> int | None:
        decoder = codecs.getincrementaldecoder(encoding)()
        line, size = 1, 0
        with open_bytes(self.path) as file:
            try:
                while chunk := file.read(_CHUNK_BYTES):
                    size += len(chunk)
                    self._check_size(size)
                    line += decoder.decode(chunk).count("\n")
                decoder.decode(b"", final=True)
            except UnicodeDecodeError as error:
                return line + error.object[: error.start].decode(encoding, "replace").count("\n")
            except UnicodeError:  # UTF-16 was named, and its mark is missing
                return line
        return None

    def _check_size(self, size: int) -> None:
        if size > limits.MAX_FILE_BYTES:
            raise InputError(
                f"{self.path} holds more than the limit of {limits.MAX_FILE_BYTES / 2**30:g} GiB of text. "
                "Use a sample of it, or split it."
            )
