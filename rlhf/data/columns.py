"""Which of a source's columns holds the prompt."""

from collections.abc import Iterable

from rlhf.core.errors import InputError

CONVERSATION_NAMES = ("messages", "conversations", "conversation")
CLEAR_NAMES = ("prompt", "prompts", *CONVERSATION_NAMES, "instruction")
"""In order of precedence."""
LOOSE_NAMES = ("question", "questions", "query", "problem", "input", "text")
"""Used only where exactly one is present, since each may also mean something else."""
PROMPT_NAMES = (*CLEAR_NAMES, *LOOSE_NAMES, "chosen")
ANSWER_NAMES = ("completion", "chosen", "response", "output", "answer", "solution", "target", "instances")
"""In order of precedence."""
ROWS_TO_RECOGNISE = 100


def plain_name(name: str) -> str:
    return "_".join(name.casefold().split())


def listing(columns: Iterable[str]) -> str:
    """For a message. A file with no header has whole prompts for names, so they are cut."""
    return ", ".join(repr(name[:40]) for name in list(columns)[:20]) or "none"


def prompt_column(columns: Iterable[str], chosen: str | None, place: str) -> str:
    """The plain name of the prompt's column: the one the user chose, or one that is recognised."""
    found = list(columns)
    plain = {plain_name(name) for name in found}
    if chosen is not None:
        if plain_name(chosen) in plain:
            return plain_name(chosen)
        raise InputError(
            f"{place}: no column '{chosen}'. The columns are {listing(found)}. Set data.column to one."
        )
    if clear := next((name for name in CLEAR_NAMES if name in plain), None):
        return clear
    loose = [name for name in LOOSE_NAMES if name in plain]
    if len(loose) > 1:
        raise InputError(
            f"{place}: the prompt could be in '{loose[0]}' or in '{loose[1]}'. Set data.column to one."
        )
    if loose:
        return loose[0]
    if {"chosen", "rejected"} <= plain:
        return "chosen"
    raise InputError(
        f"{place}: no prompt column. Expected 'prompt', 'messages', 'conversations', 'instruction', "
        f"'question', 'text', or 'chosen' with 'rejected'; found {listing(found)}. "
        "Set data.column, or add a header that names the column 'prompt'."
    )
