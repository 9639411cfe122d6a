"""From a row to what it asks: plain text, a conversation, Alpaca, Self-Instruct or a preference pair."""

import ast
import json
import os
from collections.abc import Iterable, Iterator
from itertools import chain, islice, takewhile
from typing import Any, NamedTuple

from rlhf.core.errors import InputError
from rlhf.data.columns import CLEAR_NAMES, CONVERSATION_NAMES, plain_name, prompt_column
from rlhf.data.prompt import ASSISTANT_CUE, Message
from rlhf.data.rows import Notes, Row

Content = str | list[Message]

_ROWS_TO_RECOGNISE = 100
_ROLES = {"human": "user", "prompter": "user", "gpt": "assistant", "chatgpt": "assistant"}
_ROLES |= dict.fromkeys(("bot", "model", "bing", "bard"), "assistant")


class Request(NamedTuple):
    """A prompt before it is tokenized."""

    place: str
    content: Content
    columns: dict[str, Any]


def read_requests(rows: Iterable[Row], column: str | None, notes: Notes) -> Iterator[Request]:
    rows = iter(rows)
    head = list(islice(rows, _ROWS_TO_RECOGNISE))
    if not head:
        return
    main = prompt_column(dict.fromkeys(name for row in head for name in row.values), column, head[0].place)
    # A JSON file may mix layouts, but a row never falls back on a column that might hold something else.
    accepted = (main,) if column else (main, *CLEAR_NAMES)
    keys: tuple[str, ...] | None = None
    for place, values in chain(head, rows):
        if tuple(values) != keys:
            keys = tuple(values)
            names = {plain_name(key): key for key in keys}
            name = next((name for name in accepted if name in names), None)
            if column in values:
                names[main] = column
            elif len(rivals := [key for key in keys if plain_name(key) == name]) > 1:
                raise InputError(f"{place}: both {rivals} could hold the prompt. Set data.column to one.")
        fields = {plain: values[key] for plain, key in names.items()}
        content = _content(name, fields, column is None, place) if name else ""
        if content is None:
            notes.count("Left out {rows} whose chosen and rejected texts share no prompt", place)
        elif _is_blank(content):
            notes.count("Left out {rows} with no prompt", place)
        else:
            used = names[name] if name and name != "chosen" else None
            yield Request(place, content, {key.strip(): v for key, v in values.items() if key != used})


def _content(name: str, fields: dict[str, Any], with_companions: bool, place: str) -> Content | None:
    if name == "chosen" and "rejected" in fields:
        return _shared_prompt(fields["chosen"], fields["rejected"], place)
    value = _unpacked(fields[name]) if name in CONVERSATION_NAMES else fields[name]
    if isinstance(value, list):
        messages = _up_to_answer(_messages(value, place))
        return _with_system(messages, fields, place) if with_companions else messages
    if name == "instruction" and with_companions:
        return _instruction(fields, place)
    return _text(value, place)


def _is_blank(content: Content) -> bool:
    if isinstance(content, str):
        return not content.strip()
    return not any(message["role"] != "system" and message["content"].strip() for message in content)


def _text(value: Any, place: str) -> str:
    if isinstance(value, str):
        return value
    if value is None or value != value:  # NaN is how pandas writes an empty cell
        return ""
    if type(value) in (int, float):
        return str(value)
    raise InputError(
        f"{place}: expected text or a list of chat messages, not {repr(value)[:60]}. "
        "Correct the row, or set data.column to the column that holds the prompt."
    )


def _unpacked(value: Any) -> Any:
    """A table's cell holds a list as JSON, or as Python's notation if pandas wrote it."""
    if isinstance(value, str) and value.lstrip().startswith("["):
        for parse in (json.loads, ast.literal_eval):
            try:
                return parse(value.strip())
            except (ValueError, SyntaxError, TypeError, RecursionError):
                continue
    return value


def _messages(turns: list[Any], place: str) -> list[Message]:
    messages = []
    for turn in turns:
        fields = {key.lower(): value for key, value in turn.items()} if isinstance(turn, dict) else {}
        role = fields.get("role") or fields.get("from")
        if not isinstance(role, str) or not fields.keys() & {"content", "value", "tool_calls"}:
            raise InputError(
                f"{place}: {repr(turn)[:60]} is not a chat message. "
                'Write each as {"role": "user", "content": "..."}.'
            )
        content = fields.get("content") or fields.get("value")
        if isinstance(content, list):
            content = "".join(_text(_text_part(part), place) for part in content)
        role = role.strip().lower()
        messages.append({"role": _ROLES.get(role, role), "content": _text(content, place)})
    return messages


def _text_part(part: Any) -> Any:
    return part["text"] if isinstance(part, dict) and part.get("text") is not None else part


def _up_to_answer(messages: list[Message]) -> list[Message]:
    while messages and messages[-1]["role"] == "assistant":
        messages = messages[:-1]
    return messages


def _with_system(messages: list[Message], fields: dict[str, Any], place: str) -> list[Message]:
    system = _text(fields.get("system"), place)
    if system.strip() and messages and messages[0]["role"] != "system":
        return [{"role": "system", "content": system}, *messages]
    return messages


def _instruction(fields: dict[str, Any], place: str) -> Content:
    given = fields.get("input") or fields.get("context")
    instances = _unpacked(fields.get("instances"))
    if not given and isinstance(instances, list) and instances and isinstance(instances[0], dict):
        given = instances[0].get("input")
    parts = (_text(fields["instruction"], place), _text(given, place))
    text = "\n\n".join(part for part in parts if part.strip())
    history = _unpacked(fields.get("history"))
    earlier = [
        {"role": role, "content": _text(said, place)}
        for exchange in (history if isinstance(history, list) else ())
        for role, said in zip(("user", "assistant"), _exchange(exchange, place), strict=True)
    ]
    messages = _with_system([*earlier, {"role": "user", "content": text}], fields, place)
    return messages if text and len(messages) > 1 else text


def _exchange(exchange: Any, place: str) -> list[Any]:
    if isinstance(exchange, list | tuple) and len(exchange) == 2:
        return list(exchange)
    raise InputError(f"{place}: cannot read 'history'. Write it as a list of [question, answer] pairs.")


def _shared_prompt(chosen: Any, rejected: Any, place: str) -> Content | None:
    chosen, rejected = _unpacked(chosen), _unpacked(rejected)
    if isinstance(chosen, list) and isinstance(rejected, list):
        pairs = zip(_messages(chosen, place), _messages(rejected, place), strict=False)
        return _up_to_answer([turn for turn, _ in takewhile(lambda pair: pair[0] == pair[1], pairs)]) or None
    shared = os.path.commonprefix([_text(chosen, place), _text(rejected, place)])  # noqa: RUF071 (not paths)
    dialogue, cue, _ = shared.rpartition(ASSISTANT_CUE)
    return dialogue + cue if cue else None
