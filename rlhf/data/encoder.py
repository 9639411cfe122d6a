"""From text or a conversation to the tokens that the actor reads."""

from collections.abc import Sequence
from copy import copy
from typing import Any

from rlhf.data.prompt import Content, Message, transcript
from rlhf.data.template import Template


class Verbatim(str):
    """Text that is formatted for the model already, and so is never wrapped in a template."""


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


def spelled(tokenizer: Any, tokens: list[int]) -> str:
    """Exactly what a model reads, special tokens included."""
    return str(tokenizer.decode(tokens, skip_special_tokens=False, clean_up_tokenization_spaces=False))


class PromptEncoder:
    def __init__(self, tokenizer: Any, template_for_plain_text: bool) -> None:
        self.tokenizer = tokenizer
        self.template = Template.of(tokenizer)
        self._wraps_plain_text = self.template is not None and template_for_plain_text
        self._opening = opening_tokens(tokenizer)
        self._options: dict[str, Any] = {}

    def using(self, options: dict[str, Any]) -> "PromptEncoder":
        """An encoder that gives the template these tools and switches."""
        if options == self._options:
            return self
        other = copy(self)
        other._options = options
        return other

    def messages(self, content: Content) -> list[Message] | None:
        if isinstance(content, str):
            return [{"role": "user", "content": content}] if self._is_templated(content) else None
        return content

    def render(self, content: Content) -> str:
        messages = self.messages(content)
        if messages is None:
            return str(content)
        return self.template.prompt(messages, self._options) if self.template else transcript(messages)

    def has_option(self, content: Content, name: str) -> bool:
        return self.template is not None and self._is_templated(content) and self.template.has_option(name)

    def tokenize(self, contents: Sequence[Content], rendered: list[str]) -> list[list[int]]:
        batch = bare_tokens(self.tokenizer, rendered)
        return [self._opened(content, tokens) for content, tokens in zip(contents, batch, strict=True)]

    def encode(self, content: Content) -> list[int]:
        return self.tokenize([content], [self.render(content)])[0]

    def _is_templated(self, content: Content) -> bool:
        if isinstance(content, str):
            return self._wraps_plain_text and not isinstance(content, Verbatim)
        return self.template is not None

    def _opened(self, content: Content, tokens: list[int]) -> list[int]:
        # A template writes its own BOS, and so may a prompt that was formatted by hand.
        if self._is_templated(content) or not tokens or tokens[: len(self._opening)] == self._opening:
            return tokens
        return self._opening + tokens
