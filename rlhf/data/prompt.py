"""One prompt, as the actor and the rewards see it."""

from dataclasses import dataclass, field
from typing import Any

Message = dict[str, str]  # role and content

HUMAN_CUE = "\n\nHuman:"
ASSISTANT_CUE = "\n\nAssistant:"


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


def transcript(messages: list[Message]) -> str:
    """A conversation for a tokenizer with no chat template, in the dialogue format of HH-RLHF."""
    speakers = {"user": "Human", "assistant": "Assistant"}
    turns = (f"\n\n{speakers.get(m['role'], m['role'].capitalize())}: {m['content']}" for m in messages)
    return "".join(turns) + ASSISTANT_CUE
