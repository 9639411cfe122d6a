"""A file's lines, whatever its compression, encoding and line ends."""

import bz2
import gzip
import io
import lzma
import re
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, BinaryIO

import chardet

from rlhf.core.errors import InputError, first_line

MAX_FILE_BYTES = 4 * 2**30  # once unpacked

_MARKED = ("utf-8-sig", "utf-16", "utf-32")
"""What chardet calls a file with a byte-order mark."""
UNICODE = ("ascii", "utf-8", "utf-16-le", "utf-16-be", *_MARKED)
_CODE_PAGES = (*(f"cp{page}" for page in (*range(1250, 1258), 874, 932, 949, 950)), "gb18030")
"""Those of Windows. With the DOS, Mac and ISO ones to choose from too, chardet misreads more short files."""
_PACKED: dict[bytes, Any] = {rb"\x1f\x8b": gzip.open, rb"BZh\d1AY": bz2.open, rb"\xfd7zXZ": lzma.open}
_FENCE = re.compile(r"```\w*\s*")


def encoding_of(content: bytes, named: str | None = None) -> str:
    """A byte-order mark decides, then the name that the user gave, then chardet."""
    found = chardet.detect(
        content, max_bytes=MAX_FILE_BYTES, include_encodings=UNICODE + _CODE_PAGES, compat_names=False
    )["encoding"]
    # chardet names none for what it takes to be binary, such as a log full of colour codes.
    return found if found in _MARKED else named or found or "utf-8"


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
    """Holds no text: each pass over the lines reads them from the disk."""

    telling_bytes = MAX_FILE_BYTES
    """How much of the file is held in memory to find its encoding."""
    longest_line = -1
    """In characters, if there is a limit. A longer line comes in pieces."""

    def __init__(self, path: Path, encoding: str | None = None, errors: str = "strict") -> None:
        self.path = path
        self.encoding = encoding_of(_content(path, self.telling_bytes), encoding)
        self._errors = errors

    def lines(self) -> Iterator[str]:
        """Each line, ending in `\\n` however it ended in the file."""
        line_number = 1
        with open_bytes(self.path) as file, io.TextIOWrapper(file, self.encoding, self._errors) as text:
            try:
                while line := text.readline(self.longest_line):
                    yield line.removeprefix("\ufeff")  # files joined end to end hold several marks
                    line_number += 1
            except UnicodeError as error:
                if isinstance(error, UnicodeDecodeError):  # raised for a whole block of lines
                    line_number += error.object[: error.start].decode(self.encoding, "replace").count("\n")
                raise InputError(
                    f"{self.place(line_number)}: not valid {self.encoding} text. Save the file as UTF-8, "
                    "or name its encoding in data.encoding, such as cp1251 or shift_jis."
                ) from None

    def unfenced_lines(self) -> Iterator[str]:
        """The lines, with a Markdown code fence around them blanked."""
        lines = self.lines()
        first = next(lines, "")
        if _FENCE.fullmatch(first):
            yield from io.StringIO("\n" + "".join(lines).rstrip().removesuffix("```"))
        else:
            yield first
            yield from lines

    def place(self, line: int) -> str:
        return f"{self.path}, line {line}"


def _content(path: Path, most: int) -> bytes:
    content = io.BytesIO()
    with open_bytes(path) as file:
        while block := file.read(2**20):
            if content.tell() < most:
                content.write(block)
            if max(file.tell(), path.stat().st_size) > MAX_FILE_BYTES:
                raise InputError(
                    f"{path} holds more than the limit of {MAX_FILE_BYTES / 2**30:g} GiB of text. "
                    "Use a sample of it, or split it."
                )
    return content.getvalue()
