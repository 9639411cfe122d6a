"""What an answer's text holds, for any script and with no tokenizer."""

import re
from collections.abc import Hashable, Sequence
from itertools import pairwise

COMMON_END_MARKERS = ("<|endoftext|>", "</s>", "<|im_end|>")
INVISIBLE = "\u200b\u200c\u200d\u2060\ufeff"

# Thai, Lao, Myanmar, Khmer, kana and Han are written without spaces: each character stands for a word.
_UNSPACED = "\u0e00-\u0eff\u1000-\u109f\u1780-\u17ff\u3040-\u30ff\u3400-\u9fff"
_CHUNK = re.compile(f"[{_UNSPACED}]|[^\\s{_UNSPACED}]+")
_COMBINING = "\u0300-\u036f\u0591-\u05c7\u064b-\u065f\u0900-\u0963\u0966-\u0dff"
_LETTER = f"(?:[^\\W_{_UNSPACED}]|[{_COMBINING}])"
WORD = re.compile(f"[{_UNSPACED}]|{_LETTER}(?:['’]?{_LETTER})*")
_CLOSING_TAG = re.compile(r"</([\w-]+)>")
_LOOP_TOKENS = 12
"""Fewer repeated tokens may be the digits of a number."""


def words(text: str, markers: Sequence[str] = COMMON_END_MARKERS) -> list[str]:
    """Runs of letters or digits, in lower case, less tags, end markers and their broken-off tails."""
    chunks = _CHUNK.findall(without_markup(text, markers))
    return WORD.findall(" ".join(c for c in chunks if not _is_marker_tail(c, markers)).lower())


def without_markup(text: str, markers: Sequence[str]) -> str:
    """Less spelled-out end markers, and tags that are closed, such as `<answer>` and `</answer>`."""
    for marker in markers:
        text = text.replace(marker, " ")
    for name in dict.fromkeys(_CLOSING_TAG.findall(text)):
        text = text.replace(f"<{name}>", " ").replace(f"</{name}>", " ")
    return text


def is_unspaced(word: str) -> bool:
    """It is one character of a script that is written without spaces."""
    return bool(re.fullmatch(f"[{_UNSPACED}]", word))


def distinct_share(answer_words: Sequence[str], tokens: Sequence[int] = ()) -> float:
    """The share of words that are not repeats. Token pairs catch a loop glued into one long word."""
    pairs = list(pairwise(tokens)) if len(tokens) >= _LOOP_TOKENS else []
    return min(_share(answer_words), _share(pairs))


def spells_marker(text: str, markers: Sequence[str]) -> bool:
    """Whole or broken off. Tables and HTML have a marker's brackets, and none of its letters."""
    return any(marker[:5] in text or marker[-5:] in text for marker in markers)


def _share(items: Sequence[Hashable]) -> float:
    return len(set(items)) / len(items) if items else 1.0


def _is_marker_tail(word: str, markers: Sequence[str]) -> bool:
    return (
        len(word) > 1
        and word.endswith(">")
        and all(any(piece in marker for marker in markers) for piece in word.split(">"))
    )
