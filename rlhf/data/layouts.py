"""From a row to what it asks: plain text, a conversation, Alpaca, Self-Instruct or a preference pair."""

import os
from collections.abc import Iterable, Iterator
from itertools import chain, islice, takewhile
from typing import Any, NamedTuple

from rlhf.core.errors import InputError
from rlhf.data import cells
from rlhf.data.columns import CLEAR_NAMES, CONVERSATION_NAMES, ROWS_TO_RECOGNISE, plain_name, prompt_column
from rlhf.data.prompt import ASSISTANT_CUE, Content, Message, is_prefilled
from rlhf.data.rows import Notes, Row

_PREFILLING_NAMES = ("prompt", "prompts")
"""Under any other name, a closing assistant turn is an old answer."""
_USUAL_ROLES = ("system", "developer", "user", "assistant", "tool", "ipython")
_COMPANIONS = ("system", "history", "tools", "documents", "chat_template_kwargs")
_PARTLY_READ = (
    "Read only the prompt's own text in {rows} holding more for a chat template: data.whole_rows is false, "
    "as it stays in a run that began without that setting. A new run reads it all"
)


class Request(NamedTuple):
    """A prompt before it is tokenized."""

    place: str
    asked: Content
    """Its text, or the role and text of each turn before the answer. Reward functions get this."""
    content: Content
    """With all else in the row that belongs in a conversation."""
    options: dict[str, Any]
    columns: dict[str, Any]
    unused: list[str]
    """The columns that hold something, and went into none of the above."""


def read_requests(
    rows: Iterable[Row], column: str | None, notes: Notes, whole_rows: bool = True, keep_blank: bool = False
) -> Iterator[Request]:
    rows = iter(rows)
    head = list(islice(rows, ROWS_TO_RECOGNISE))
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
        layout = _Layout({plain: values[key] for plain, key in names.items()}, place, notes, whole_rows)
        own = layout.prompt(name, is_recognised=column is None) if name else ""
        if own is None:
            notes.count("Left out {rows} whose chosen and rejected texts share no prompt", place)
        elif is_blank(asked := _bare(own)) and not keep_blank:
            notes.count("Left out {rows} with no prompt", place)
        else:
            content, options = (layout.opened(own), layout.options()) if whole_rows else (asked, {})
            if not whole_rows and (own != asked or layout.has_more()):
                notes.count(_PARTLY_READ, place)
            taken = names[name] if name and name != "chosen" else None
            columns = {key.strip(): value for key, value in values.items() if key != taken}
            unused = [names[plain].strip() for plain, v in layout.left.items() if not cells.is_empty(v)]
            yield Request(place, asked, content, options, columns, unused)


class _Layout:
    """Takes from one row's fields what it can use, so that those left can be named."""

    def __init__(self, fields: dict[str, Any], place: str, notes: Notes, whole_rows: bool) -> None:
        self.left = fields
        self._place, self._notes, self._whole_rows = place, notes, whole_rows

    def prompt(self, name: str, is_recognised: bool) -> Content | None:
        value = self.left.pop(name)
        if name == "chosen" and "rejected" in self.left:
            return shared_prompt(value, self.left.pop("rejected"), self._place)
        if name in CONVERSATION_NAMES or (self._whole_rows and cells.looks_like_conversation(value)):
            value = cells.unpacked(value)
        if isinstance(value, list):
            messages = self._without_old_answer(cells.as_messages(value, self._place), name)
            for role in dict.fromkeys(m["role"] for m in messages if m["role"] not in _USUAL_ROLES):
                self._notes.count(f"Kept in {{rows}} the unusual role {role[:20]!r}", self._place)
            return self._with_system(messages) if is_recognised else messages
        if cells.looks_like_conversation(value):
            self._notes.count("Read as plain text {rows} starting like a list of chat messages", self._place)
        text = cells.as_text(value, self._place)
        return self.opened(self._with_input(text)) if name == "instruction" and is_recognised else text

    def opened(self, content: Content) -> Content:
        """After the row's `system` and `history`."""
        if not content or not self.left.keys() & {"system", "history"}:
            return content
        turns = [{"role": "user", "content": content}] if isinstance(content, str) else content
        system = turns[:1] if turns[0]["role"] == "system" else []
        whole = self._with_system([*system, *self._history(), *turns[len(system) :]])
        return whole if len(whole) > len(turns) else content

    def options(self) -> dict[str, Any]:
        """For the chat template."""
        options: dict[str, Any] = {}
        for name in ("tools", "documents"):
            if name in self.left and (listed := cells.as_tools(self.left[name])) is not None:
                options |= {name: listed} if listed else {}
                del self.left[name]
        if isinstance(switches := cells.unpacked(self.left.get("chat_template_kwargs")), dict):
            options |= {name: value for name, value in switches.items() if value is not None}
            del self.left["chat_template_kwargs"]
        return options

    def has_more(self) -> bool:
        return not all(cells.is_empty(self.left.get(name)) for name in _COMPANIONS)

    def _without_old_answer(self, messages: list[Message], name: str) -> list[Message]:
        if not is_prefilled(messages):
            return messages
        if self._whole_rows and name in _PREFILLING_NAMES and messages[-1]["content"].strip():
            self._notes.count("Answers go on from the closing assistant turn of {rows}", self._place)
            return messages
        self._notes.count("Left out the closing assistant turn of {rows}, as an old answer", self._place)
        return _up_to_answer(messages)

    def _with_system(self, messages: list[Message]) -> list[Message]:
        given = self.left.get("system")
        if not messages or not isinstance(given, str | int | float):
            return messages
        system = {"role": "system", "content": cells.as_text(given, self._place)}
        if system["content"].strip() and messages[0]["role"] != "system":
            messages = [system, *messages]
        if messages[0] == system:
            del self.left["system"]
        return messages

    def _with_input(self, instruction: str) -> str:
        name = next((name for name in ("input", "context") if self.left.get(name)), None)
        given = self.left.pop(name) if name else None
        instances = cells.unpacked(self.left.get("instances"))
        if not given and isinstance(instances, list) and instances and isinstance(instances[0], dict):
            given = instances[0].get("input")
            if len(instances) == 1:  # else the column is named as unread
                del self.left["instances"]
        return "\n\n".join(part for part in (instruction, cells.as_text(given, self._place)) if part.strip())

    def _history(self) -> list[Message]:
        history = cells.unpacked(self.left.get("history"))
        if not isinstance(history, list):
            return []
        if all(map(cells.is_message, history)):
            del self.left["history"]
            return cells.as_messages(history, self._place)
        if not all(isinstance(exchange, list | tuple) and len(exchange) == 2 for exchange in history):
            return []  # no conversation: it is left to the reward, or named as unread
        del self.left["history"]
        return [
            {"role": role, "content": cells.as_text(said, self._place)}
            for exchange in history
            for role, said in zip(("user", "assistant"), exchange, strict=True)
        ]


def _bare(content: Content) -> Content:
    if isinstance(content, str):
        return content
    return [_role_and_text(message) for message in _up_to_answer(content)]


def _role_and_text(message: Message) -> Message:
    return {"role": message["role"], "content": message["content"]}


def is_blank(content: Content) -> bool:
    if isinstance(content, str):
        return not content.strip()
    return not any(message["role"] != "system" and message["content"].strip() for message in content)


def _up_to_answer(messages: list[Message]) -> list[Message]:
    while is_prefilled(messages):
        messages = messages[:-1]
    return messages


def shared_prompt(chosen: Any, rejected: Any, place: str) -> Content | None:
    chosen, rejected = cells.unpacked(chosen), cells.unpacked(rejected)
    if isinstance(chosen, list) and isinstance(rejected, list):
        pairs = zip(cells.as_messages(chosen, place), cells.as_messages(rejected, place), strict=False)
        same = takewhile(lambda pair: _role_and_text(pair[0]) == _role_and_text(pair[1]), pairs)
        return _up_to_answer([turn for turn, _ in same]) or None
    texts = [cells.as_text(chosen, place), cells.as_text(rejected, place)]
    dialogue, cue, _ = os.path.commonprefix(texts).rpartition(ASSISTANT_CUE)  # noqa: RUF071 (not paths)
    return dialogue + cue if cue else None
