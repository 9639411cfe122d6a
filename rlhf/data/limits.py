"""Sizes past which a source is more likely a mistake than a set of prompts."""

from typing import Any

from rlhf.core.errors import InputError

MAX_ROW_CHARACTERS = 10_000_000
MAX_CHARACTERS_A_TOKEN = 100  # a text with more for each token allowed is too long, and is not tokenized
MAX_ROWS = 20_000_000  # of one source of prompts
MAX_DEPTH = 64  # of lists and mappings within a row


def check_row_size(characters: int, place: str) -> None:
    if characters > MAX_ROW_CHARACTERS:
        raise InputError(
            f"{place}: the row is longer than the limit of {MAX_ROW_CHARACTERS:,} characters. "
            "Split it or remove it."
        )


def is_too_deep(value: Any) -> bool:
    level = [value]
    for _ in range(MAX_DEPTH + 1):
        nested = [each for each in level if isinstance(each, dict | list | tuple)]
        if not nested:
            return False
        level = [item for each in nested for item in (each.values() if isinstance(each, dict) else each)]
    return True


def check_depth(row: Any, place: str) -> None:
    if is_too_deep(row):
        raise InputError(
            f"{place}: the row is nested deeper than the limit of {MAX_DEPTH} levels. "
            "Flatten that column, or remove it."
        )
