"""From text or a conversation to the tokens that the actor reads."""

from collections.abc import Sequence
from typing import Any

from rlhf.data.layouts import Content
from rlhf.data.prompt import Message, transcript


def opening_tokens(tokenizer: Any) -> list[int]:
    """What the tokenizer puts before a text, such as BOS. What it puts after would end the prompt."""
    bare = tokenizer("a", add_special_tokens=False)["input_ids"]
    framed = tokenizer("a")["input_ids"]
    if not bare:
        return [token for token in framed[:1] if token == tokenizer.bos_token_id]
    return next((framed[:at] for at in range(len(framed)) if framed[at : at + len(bare)] == bare), [])


def bare_tokens(tokenizer: Any, texts: list[str]) -> list[list[int]]:
    if not texts:
        return []
    return tokenizer(texts, add_special_tokens=False, return_attention_mask=False, verbose=False)["input_ids"]


class PromptEncoder:
    def __init__(self, tokenizer: Any, template_for_plain_text: bool) -> None:
        self.tokenizer = tokenizer
        self._has_template = bool(getattr(tokenizer, "chat_template", None))
        self._wraps_plain_text = self._has_template and template_for_plain_text
        self._opening = opening_tokens(tokenizer)

    def messages(self, content: Content) -> list[Message] | None:
        if isinstance(content, str):
            return [{"role": "user", "content": content}] if self._wraps_plain_text else None
        return content

    def render(self, content: Content) -> str:
        messages = self.messages(content)
        if messages is None:
            return str(content)
        if not self._has_template:
            return transcript(messages)
        return self.tokenizer.apply_chat_template(messages, add_generation_prompt=True, tokenize=False)

    def tokenize(self, contents: Sequence[Content], rendered: list[str]) -> list[list[int]]:
        batch = bare_tokens(self.tokenizer, rendered)
        return [self._opened(content, tokens) for content, tokens in zip(contents, batch, strict=True)]

    def encode(self, content: Content) -> list[int]:
        return self.tokenize([content], [self.render(content)])[0]

    def _opened(self, content: Content, tokens: list[int]) -> list[int]:
        templated = self._wraps_plain_text if isinstance(content, str) else self._has_template
        # A template writes its own BOS, and so may a prompt that was formatted by hand.
        if templated or not tokens or tokens[: len(self._opening)] == self._opening:
            return tokens
        return self._opening + tokens


def plain_text(content: Content) -> str:
    if isinstance(content, str):
        return content
    is_lone_question = len(content) == 1 and content[0]["role"] == "user"
    return content[0]["content"] if is_lone_question else transcript(content)
