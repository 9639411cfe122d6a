"""From one value of a row to text, chat messages or tools."""

import ast
import json
import math
import re
import warnings
from typing import Any

from rlhf.core.errors import InputError
from rlhf.data.limits import is_too_deep
from rlhf.data.prompt import Message

FOR_A_PROMPT = "Correct the row, or set data.column to the column that holds the prompt."
_ROLES = {"human": "user", "prompter": "user", "gpt": "assistant", "chatgpt": "assistant"}
_ROLES |= dict.fromkeys(("bot", "model", "bing", "bard"), "assistant")
MESSAGE_KEYS = ("role", "from", "content", "value")
_TRUTHS = {"true": 1.0, "yes": 1.0, "false": 0.0, "no": 0.0}
_TEXT_PARTS = ("text", "input_text", "output_text")
_PACKED_CONVERSATION = re.compile(r"""\s*\[\s*\{.*?["'](role|from)["']\s*:""", re.DOTALL | re.IGNORECASE)
_STRING_OR_GAP = re.compile(r"""('(?:\\.|[^'\\])*'|"(?:\\.|[^"\\])*")|(?<=\})\s+(?=\{)""")


def as_text(value: Any, place: str, remedy: str = FOR_A_PROMPT) -> str:
    if isinstance(value, str):
        return value
    if value is None or value != value:  # NaN is how pandas writes an empty cell
        return ""
    if type(value) in (int, float):
        return str(value)
    raise InputError(f"{place}: expected text or a list of chat messages, not {repr(value)[:60]}. {remedy}")


def as_number(value: Any) -> float | None:
    """True is 1 and false is 0, also as a table's text."""
    text = str(value).strip().lower()
    try:
        number = _TRUTHS[text] if text in _TRUTHS else float(text)
    except ValueError:
        return None
    return number if math.isfinite(number) else None


def is_empty(value: Any) -> bool:
    if isinstance(value, str):
        return not value.strip()
    return value is None or value != value or value in ([], {})


def unpacked(value: Any) -> Any:
    """A table's cell holds a list or a mapping as JSON, or as Python's notation if pandas wrote it."""
    if isinstance(value, str) and value.lstrip().startswith(("[", "{")):
        for parse in (json.loads, _python_value):
            try:
                return value if is_too_deep(parsed := parse(value.strip())) else parsed
            except (ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
                continue
    return value


def _python_value(text: str) -> Any:
    """NumPy prints an array's items with no commas between them."""
    with warnings.catch_warnings(action="ignore"):
        return ast.literal_eval(_STRING_OR_GAP.sub(lambda found: found[1] or ", ", text))


def looks_like_conversation(value: Any) -> bool:
    return isinstance(value, str) and bool(_PACKED_CONVERSATION.match(value))


def role_of(turn: Any) -> str | None:
    fields = lower_keys(turn)
    role = fields.get("role") or fields.get("from")
    return _ROLES.get(role.strip().lower(), role.strip().lower()) if isinstance(role, str) else None


def is_message(turn: Any) -> bool:
    return role_of(turn) is not None and bool(lower_keys(turn).keys() & {"content", "value", "tool_calls"})


def as_messages(turns: list[Any], place: str) -> list[Message]:
    return [_message(turn, place) for turn in turns]


def lower_keys(turn: Any) -> dict[str, Any]:
    return {str(key).lower(): value for key, value in turn.items()} if isinstance(turn, dict) else {}


def _message(turn: Any, place: str) -> Message:
    if not is_message(turn):
        raise InputError(
            f"{place}: {repr(turn)[:60]} is not a chat message. "
            'Write each as {"role": "user", "content": "..."}.'
        )
    fields = lower_keys(turn)
    content = fields.get("content") or fields.get("value")
    if isinstance(content, list):
        content = "".join(_text_of_part(part, place) for part in content)
    # Parquet gives every message every field, and a template takes an empty tool_calls for a call.
    others = {key: v for key, v in fields.items() if key not in MESSAGE_KEYS and not is_empty(v)}
    if isinstance(calls := unpacked(others.get("tool_calls")), list):
        others["tool_calls"] = [_with_unpacked_arguments(call) for call in calls]
    return {"role": role_of(turn), "content": as_text(content, place), **others}


def _text_of_part(part: Any, place: str) -> str:
    if not isinstance(part, dict):
        return as_text(part, place)
    kind = part.get("type") or next((key for key in part if key not in ("type", "value")), "text")
    if part.get("text") is None and kind not in _TEXT_PARTS:
        raise InputError(
            f"{place}: a message has a part of type '{kind}', and this trainer reads text alone. "
            "Remove the part, or the row."
        )
    return as_text(part.get("value") if part.get("text") is None else part["text"], place)


def _with_unpacked_arguments(call: Any) -> Any:
    """OpenAI's format holds a call's arguments as JSON text. Templates expect the mapping."""
    if not isinstance(call, dict):
        return call
    readers = {"function": _with_unpacked_arguments, "arguments": unpacked}
    return {key: readers[key](value) if key in readers else value for key, value in call.items()}


def as_tools(value: Any) -> list[dict[str, Any]] | None:
    """Tools or documents. None for anything else, such as a `tools` column that lists a hammer and a saw."""
    value = unpacked(value)
    items = [unpacked(item) for item in (value if isinstance(value, list) else [value])]
    return _without_nulls(items) if all(isinstance(item, dict) for item in items) else None


def _without_nulls(value: Any) -> Any:
    """Parquet gives every tool the parameters of every other, as nulls."""
    if isinstance(value, list):
        return [_without_nulls(item) for item in value]
    if isinstance(value, dict):
        return {k: _without_nulls(v) for k, v in value.items() if v is not None or k in ("default", "const")}
    return value
