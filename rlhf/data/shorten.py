"""Fitting an over-long prompt: the oldest turns go first, then the start of the last one.

The text is cut and encoded again, so the BOS, the template and the assistant's cue stay whole.
"""

import re
from bisect import bisect_left
from collections.abc import Callable, Sequence

from rlhf.data.encoder import PromptEncoder
from rlhf.data.limits import MAX_CHARACTERS_A_TOKEN
from rlhf.data.prompt import ASSISTANT_CUE, HUMAN_CUE, Content, Message


def shorten(content: Content, encoder: PromptEncoder, limit: int) -> Content | None:
    """None if the limit leaves no room for any of the user's words."""
    if isinstance(content, str):
        return _shorten_text(content, encoder, limit)
    system = content[:1] if content[0]["role"] == "system" else []
    return _shorten_conversation(system, content[len(system) :], encoder, limit) or (
        _shorten_conversation([], content[1:], encoder, limit) if system else None
    )


def _shorten_text(text: str, encoder: PromptEncoder, limit: int) -> Content | None:
    starts = [turn.start() for turn in re.finditer(HUMAN_CUE, text)] or [0]
    if fitting := _first_fitting(starts, lambda start: text[start:], encoder, limit):
        return fitting
    last = text[starts[-1] :]
    head = HUMAN_CUE if last.startswith(HUMAN_CUE) else ""
    cue = re.search(rf"{ASSISTANT_CUE}\s*\Z", last)
    tail = cue.group() if cue else ""
    words = last.removeprefix(head).removesuffix(tail)
    return _cut_start(words, lambda rest: f"{head} {rest}{tail}" if head else rest + tail, encoder, limit)


def _shorten_conversation(
    system: list[Message], turns: list[Message], encoder: PromptEncoder, limit: int
) -> Content | None:
    starts = [index for index, turn in enumerate(turns) if turn["role"] == "user"] or [0]
    if fitting := _first_fitting(starts, lambda start: system + turns[start:], encoder, limit):
        return fitting
    question, *after = turns[starts[-1] :]
    return _cut_start(
        question["content"], lambda rest: [*system, {**question, "content": rest}, *after], encoder, limit
    )


def _first_fitting(
    starts: Sequence[int], build: Callable[[int], Content], encoder: PromptEncoder, limit: int
) -> Content | None:
    def fits(content: Content) -> bool:
        is_huge = len(encoder.render(content)) > MAX_CHARACTERS_A_TOKEN * limit
        return not is_huge and len(encoder.encode(content)) <= limit

    index = bisect_left(starts, True, key=lambda start: fits(build(start)))
    return build(starts[index]) if index < len(starts) else None


def _cut_start(
    text: str, build: Callable[[str], Content], encoder: PromptEncoder, limit: int
) -> Content | None:
    """Cuts between words; between characters only where the last word is itself too long, as in Chinese."""
    text = text[-limit * MAX_CHARACTERS_A_TOKEN :]
    words = [word.start() for word in re.finditer(r"\S+", text)]
    if not words:
        return None

    def from_start(start: int) -> Content:
        return build(text[start:])

    return _first_fitting(words, from_start, encoder, limit) or _first_fitting(
        range(words[-1], len(text.rstrip())), from_start, encoder, limit
    )
