"""Sizes past which a source is more likely a mistake than a set of prompts."""

from rlhf.core.errors import InputError

MAX_ROW_CHARACTERS = 10_000_000
MAX_ROWS = 20_000_000  # of one source of prompts


def check_row_size(characters: int, place: str) -> None:
    if characters > MAX_ROW_CHARACTERS:
        raise InputError(
            f"{place}: the row is longer than the limit of {MAX_ROW_CHARACTERS:,} characters. "
            "Split it or remove it."
        )
