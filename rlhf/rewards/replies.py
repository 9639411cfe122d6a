"""Checks that what a function or a service gave back is one score for each answer."""

import reprlib
from typing import Any


class BadScores(ValueError):
    """The message completes the sentence 'The reward returned ...'."""


def as_scores(reply: Any, count: int) -> list[float | None]:
    """None, NaN and infinities pass through: what they mean is up to the caller."""
    values = _plain(reply)
    if not isinstance(values, list | tuple):
        raise BadScores(f"{reprlib.repr(values)}, not a list of scores")
    if len(values) != count:
        raise BadScores(f"{len(values)} score(s) for {count} answer(s)")
    return [_as_score(value, position) for position, value in enumerate(values, start=1)]


def _as_score(value: Any, position: int) -> float | None:
    value = _plain(value)
    if isinstance(value, list | tuple) and len(value) == 1:  # a column of logits, shape [answers, 1]
        value = _plain(value[0])
    if value is None:
        return None
    try:
        if not isinstance(value, str | bytes):
            return float(value)
    except (TypeError, ValueError, OverflowError):
        pass
    raise BadScores(f"{reprlib.repr(value)} for answer {position}, which is not a number")


def _plain(value: Any) -> Any:
    """Arrays, tensors and series as Python lists or numbers."""
    return value.tolist() if hasattr(value, "tolist") else value
