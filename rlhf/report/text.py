"""A saved log as lines, however the terminal, the shell or an editor left it."""

import codecs
import gzip
import io
import re
from collections.abc import Iterator
from pathlib import Path

_GZIP_MAGIC = b"\x1f\x8b"
_ANSI_CODE = re.compile(r"\x1b\[[0-?]*[ -/]*[@-~]")


def read_lines(path: Path) -> Iterator[str]:
    """A carriage return ends a line too, which parts progress bars from what was printed over them."""
    with path.open("rb") as file:
        stream: io.BufferedReader | gzip.GzipFile = file
        if file.peek(2).startswith(_GZIP_MAGIC):
            stream = gzip.GzipFile(fileobj=file)
        with io.TextIOWrapper(stream, _encoding(stream.peek(1024)), errors="replace") as text:
            for line in text:
                yield _ANSI_CODE.sub("", line)


def _encoding(head: bytes) -> str:
    if head.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        return "utf-16"
    # With no mark, UTF-16 shows as a zero in every other byte of ASCII text.
    even_zeros, odd_zeros = head[0::2].count(0), head[1::2].count(0)
    if abs(even_zeros - odd_zeros) > len(head) / 4:
        return "utf-16-le" if odd_zeros > even_zeros else "utf-16-be"
    return "utf-8-sig"
