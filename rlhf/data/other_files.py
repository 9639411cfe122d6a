"""Files that are given as prompts by mistake. Read a line at a time, most would seem to work."""

import re
from pathlib import Path

from rlhf.core.decoding import open_bytes
from rlhf.core.errors import InputError

_SAVE = "Save the prompts as plain text with one on each line, or as CSV, JSONL or an Excel workbook."
_KINDS = (
    # What it is, its suffixes, how its content starts, and the fix.
    ("an RTF document", ".rtf", r"\{\\rtf\d", _SAVE),
    (
        "an HTML page",
        ".html .htm .mht",
        r"<!doctype html|<html[\s>]",
        f"{_SAVE} If it was downloaded, the link led to a page about the file.",
    ),
    ("an XML document", ".xml", r"<\?xml\s", _SAVE),
    ("a PDF document", ".pdf", r"%PDF-\d", _SAVE),
    ("a word processor's document", ".doc .docx .odt .pages", None, _SAVE),
    ("a Numbers document", ".numbers", None, "Export it as CSV or as an Excel workbook."),
    ("a config file", ".yaml .yml .toml .ini", None, _SAVE),
    ("a program", ".py .ipynb .sh", None, "Give the file of prompts that it writes."),
    ("a Git LFS pointer", "", r"version https://git-lfs", "Fetch the file with git lfs pull."),
)


def refuse_other_file(path: Path) -> None:
    with open_bytes(path) as file:
        # Without its zero bytes and its byte-order mark, ASCII is the same in every encoding.
        start = (
            file.read(400)
            .replace(b"\0", b"")
            .lstrip(b"\xef\xbb\xbf\xfe\xff")
            .decode("ascii", "replace")
            .lstrip()
        )
    for kind, suffixes, opening, fix in _KINDS:
        if path.suffix.lower() in suffixes.split() or (opening and re.match(opening, start, re.IGNORECASE)):
            raise InputError(f"{path} is {kind}, not a file of prompts. {fix}")
