"""One prompt, as the actor and the rewards see it."""

import json
from dataclasses import dataclass, field
from typing import Any

Message = dict[str, Any]  # role, content as text, and whatever else the row gave, such as tool_calls
Content = str | list[Message]

HUMAN_CUE = "\n\nHuman:"
ASSISTANT_CUE = "\n\nAssistant:"
_LONGEST_SHOWN = 300


@dataclass(frozen=True)
class Prompt:
    text: str
    """For reward functions and samples: plain text as written, a lone user message, or a transcript."""
    tokens: list[int]
    """What the actor reads. Never empty."""
    messages: list[Message] | None = None
    """The conversation, if the row was one or the actor read it through a chat template."""
    columns: dict[str, Any] = field(default_factory=dict)
    """The row's other columns."""
    options: dict[str, Any] = field(default_factory=dict)
    """For a chat template: tools, documents, and switches such as enable_thinking."""

    def shown_columns(self) -> dict[str, Any]:
        """For a log or a page. A long value, such as a problem's tests, is cut off with an ellipsis."""
        return {name: _shown(value) for name, value in self.columns.items() if value is not None}

    def conversation(self) -> list[Message]:
        return self.messages or [{"role": "user", "content": self.text}]

    def answered(self, answer: str) -> list[Message]:
        """The conversation with its answer, which goes on from a prefilled one."""
        *earlier, last = turns = self.conversation()
        if is_prefilled(turns):
            return [*earlier, last | {"content": last["content"] + answer}]
        return [*turns, {"role": "assistant", "content": answer}]


def _shown(value: Any) -> Any:
    if isinstance(value, int | float):
        return value
    text = value if isinstance(value, str) else json.dumps(value, ensure_ascii=False, default=str)
    return text if len(text) <= _LONGEST_SHOWN else text[:_LONGEST_SHOWN] + "…"


def is_prefilled(messages: list[Message]) -> bool:
    return bool(messages) and messages[-1]["role"] == "assistant"


def transcript(messages: list[Message]) -> str:
    """A conversation for a tokenizer with no chat template, in the dialogue format of HH-RLHF."""
    speakers = {"user": "Human", "assistant": "Assistant"}
    turns = (f"\n\n{speakers.get(m['role'], m['role'].capitalize())}: {m['content']}" for m in messages)
    return "".join(turns) + ("" if is_prefilled(messages) else ASSISTANT_CUE)


def plain_text(content: Content) -> str:
    if isinstance(content, str):
        return content
    is_lone_question = len(content) == 1 and content[0]["role"] == "user"
    return content[0]["content"] if is_lone_question else transcript(content)
