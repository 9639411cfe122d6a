"""What the rows hold that never reaches the actor."""

from collections.abc import Callable, Iterable
from typing import Any

from rlhf.data.cells import is_empty
from rlhf.data.encoder import PromptEncoder
from rlhf.data.layouts import Request
from rlhf.data.prompt import Message, transcript
from rlhf.data.template import TemplateRefusal


class Unread:
    """A template reads a thing if the prompt changes without it. Each is tried on one row only."""

    def __init__(self, encoder: PromptEncoder) -> None:
        self.columns: dict[str, None] = {}
        self._encoder = encoder
        # An id only ties a result to its call, as their order does.
        self._is_read = {_label("tool_call_id", "tool"): True}

    def settle(self, fields: Iterable[str], is_read: bool) -> None:
        """For fields of the assistant's turns whose use is not up to a template."""
        self._is_read.update((_label(field, "assistant"), is_read) for field in fields)

    def observe_answered(self, turns: list[Message], options: dict[str, Any]) -> None:
        """A conversation with its answer, whose turns no prompt holds."""
        template = self._encoder.template

        def differs(other: list[Message]) -> bool:
            if template is None:
                return transcript(other) != transcript(turns)
            try:
                return template.whole(other, options) != template.whole(turns, options)
            except TemplateRefusal:
                return True

        self._observe_fields(turns, differs)

    def observe(self, request: Request, rendered: str) -> None:
        content, options = request.content, request.options
        self.columns.update(dict.fromkeys(request.unused))

        def differs(other: Any, other_options: dict[str, Any]) -> bool:
            try:
                return self._encoder.using(other_options).render(other) != rendered
            except TemplateRefusal:
                return True

        for name in options:
            if (label := f"'{name}'") not in self._is_read:
                # A switch that is set to its default changes nothing either.
                is_switch = name not in ("tools", "documents") and self._encoder.has_option(content, name)
                self._is_read[label] = is_switch or differs(content, _without(options, name))
        if not isinstance(content, str):
            self._observe_fields(content, lambda other: differs(other, options))

    def _observe_fields(self, messages: list[Message], differs: Callable[[list[Message]], bool]) -> None:
        for index, message in enumerate(messages):
            for key, value in message.items():
                label = _label(key, message["role"])
                if key != "role" and not is_empty(value) and label not in self._is_read:
                    changed = message | {key: "…"} if key == "content" else _without(message, key)
                    self._is_read[label] = differs([*messages[:index], changed, *messages[index + 1 :]])

    def notes(self) -> list[str]:
        unread = [label for label, is_read in self._is_read.items() if not is_read]
        if not unread:
            return []
        return [f"The actor does not read {', or '.join(unread)}: no chat template puts that in its prompt."]


def _label(field: str, role: str) -> str:
    return f"the '{field}' of {role} messages"


def _without(fields: dict[str, Any], name: str) -> dict[str, Any]:
    return {key: value for key, value in fields.items() if key != name}
