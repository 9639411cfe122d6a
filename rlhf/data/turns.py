"""What an assistant's turn holds beside its text: reasoning, calls, and a mark against learning it."""

from typing import Any

from rlhf.core.words import COMMON_END_MARKERS
from rlhf.data.cells import as_number, is_empty
from rlhf.data.prompt import Message

REASONING_FIELDS = ("reasoning_content", "thinking", "reasoning")
WEIGHT_NAMES = ("weight", "loss_weight", "loss", "loss_scale", "train", "training")
"""Of a turn or of a row. With 0 or less, or false, it is not to be learned."""
MIXED = "(mixed)"
"""The weight of a turn that was joined from parts whose weights differ."""


def is_answer(turn: Message) -> bool:
    """An empty turn would teach saying nothing."""
    return turn["role"] == "assistant" and (says_something(turn["content"]) or bool(turn.get("tool_calls")))


def says_something(text: str) -> bool:
    """More than space and spelled-out end markers."""
    for marker in COMMON_END_MARKERS:
        text = text.replace(marker, "")
    return bool(text.strip())


def weight_of(turn: Message) -> float | None:
    """None for a mark that is neither a number nor true or false."""
    weights = [as_number(turn[name]) for name in WEIGHT_NAMES if not is_empty(turn.get(name))]
    if any(weight is not None and weight <= 0 for weight in weights):
        return 0
    return next((weight for weight in weights if weight != 1), 1)


def calls_of(turn: Message) -> list[dict[str, Any]]:
    """Each with its `name` and `arguments`, if it is well formed."""
    calls = turn.get("tool_calls") or []
    listed = [
        call if isinstance(call, dict) else {} for call in (calls if isinstance(calls, list) else [calls])
    ]
    return [call["function"] if isinstance(call.get("function"), dict) else call for call in listed]
