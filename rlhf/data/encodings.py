"""Which encoding a text file was saved in."""

import codecs
import re
from collections.abc import Iterable

from charset_normalizer import from_bytes

_MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32"),  # before UTF-16, whose mark it starts with
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
    (codecs.BOM_UTF8, "utf-8"),
)
_CODE_PAGES = [f"cp{page}" for page in (*range(1250, 1258), 874, 932, 949, 950)] + ["gb18030"]
_SAMPLE_BYTES = 200_000
_MIN_COHERENCE = 0.3
_MIN_WESTERN_SHARE = 0.9  # of the lines; the rest may hold foreign names
_WESTERN_ALPHABETS = (
    "àâäæçéèêëîïôöœùûüÿ",
    "áéíñóúü",
    "áàâãçéêíóôõú",
    "àèéìòóù",
    "äöüßé",
    "åäöæøéšž",
    "àçèéíïòóúü",
)
# What other code pages look like when read as Windows-1252: runs of accents, or signs inside words.
_NOT_WESTERN = re.compile(r"[À-ÿ]{4}|[^\x00-\x7f]{6}|[a-z][À-ÖØ-ÞŠŒŽŸ]|[^\W\d][¡-¬¯-³µ¶¸-¿‚ƒˆ˜†‡‰][^\W\d]")


def marked_encoding(head: bytes) -> str | None:
    """The encoding that a byte-order mark, or UTF-16's zero bytes, gives away."""
    for mark, encoding in _MARKS:
        if head.startswith(mark):
            return encoding
    even, odd = head[0::2].count(0), head[1::2].count(0)
    if max(even, odd) > len(head) / 8 and min(even, odd) < max(even, odd) / 4:
        return "utf-16-be" if even > odd else "utf-16-le"
    return None


def legacy_encoding(lines: Iterable[bytes]) -> str | None:
    """The Windows code page of a file that is not UTF-8, or None where that would be a guess."""
    sample = bytearray()
    for line in lines:
        if not line.isascii():
            sample += line
        if len(sample) > _SAMPLE_BYTES:
            break
    if _is_damaged_utf8(bytes(sample)):
        return None
    if _is_western(sample.decode("cp1252", "replace")):
        return "cp1252"
    best = from_bytes(bytes(sample), cp_isolation=_CODE_PAGES).best()
    if best and best.coherence >= _MIN_COHERENCE and "cp1252" not in best.could_be_from_charset:
        return best.encoding
    return None


def _is_western(text: str) -> bool:
    """Czech or Turkish read as Windows-1252 is still letters, but not those of any one language."""
    lines = text.strip("\n").split("\n")
    return "\ufffd" not in text and sum(map(_is_western_line, lines)) >= _MIN_WESTERN_SHARE * len(lines)


def _is_western_line(line: str) -> bool:
    accented = set(re.findall(r"[ß-öø-ÿšœž]", line.lower()))
    return not _NOT_WESTERN.search(line) and any(accented <= set(letters) for letters in _WESTERN_ALPHABETS)


def _is_damaged_utf8(sample: bytes) -> bool:
    lines = [line.decode("utf-8", "replace") for line in sample.splitlines() if not line.isascii()]
    # A whole line in a code page is hardly ever valid UTF-8 by chance.
    return sum("\ufffd" not in line for line in lines) > len(lines) / 50
