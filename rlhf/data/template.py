"""A tokenizer's chat template, and what can be learned about it by rendering a small conversation."""

import os
import re
from collections.abc import Callable
from functools import cached_property
from typing import Any

from rlhf.core.errors import first_line
from rlhf.data.prompt import Message, is_prefilled

_TURNS = [
    {"role": "user", "content": "QUESTION"},
    {"role": "assistant", "content": "ANSWER"},
    {"role": "user", "content": "SEQUEL"},
]
_FIRST_MARKER = re.compile(r"<[^<>]+>|\[[^\[\]]+\]")
_KNOWN_OPENINGS = re.compile(
    r"\s*(<s>|<bos>|<\|begin_of_text\|>)?\s*"
    r"(<\|im_start\|>|<\|start_header_id\|>|<start_of_turn>|<\|system\|>|<\|user\|>|\[INST\])"
)


class TemplateRefusal(Exception):
    """A template is a program of its model's authors, and may fail in any way."""


class Template:
    def __init__(self, tokenizer: Any) -> None:
        self._tokenizer = tokenizer

    @classmethod
    def of(cls, tokenizer: Any) -> "Template | None":
        return cls(tokenizer) if getattr(tokenizer, "chat_template", None) else None

    def prompt(self, messages: list[Message], options: dict[str, Any]) -> str:
        """Up to where the model goes on."""
        ending = "continue_final_message" if is_prefilled(messages) else "add_generation_prompt"
        return self.whole(messages, options | {ending: True})

    def whole(self, messages: list[Message], options: dict[str, Any]) -> str:
        try:
            return str(self._tokenizer.apply_chat_template(messages, tokenize=False, **options))
        except Exception as error:
            raise TemplateRefusal(first_line(error).rstrip(".")) from error

    def has_option(self, name: str) -> bool:
        return name in str(self._tokenizer.chat_template)

    def wrote(self, text: str) -> bool:
        """The text has the cue for an answer, and either ends with it or starts as a conversation does."""
        if not self._cue or self._cue not in (squeezed := _squeezed(text)):
            return False
        return squeezed.endswith(self._cue) or squeezed.startswith(self._openings)

    def turn_end(self) -> int | None:
        """The token that closes an answer. Where there is none, the one that opens the next turn."""
        return self.added_tokens.get(self.closing)

    def added_token(self, text: str, stands: Callable[[str, str], bool]) -> str:
        """The longest of those that the text starts with, or ends with. Empty if there is none."""
        found = (token for token in self.added_tokens if token.strip() and stands(text, token))
        return max(found, key=len, default="")

    @cached_property
    def added_tokens(self) -> dict[str, int]:
        return dict(self._tokenizer.get_added_vocab())

    @cached_property
    def closing(self) -> str:
        """The text of `turn_end`."""
        last, earlier = self._between(_TURNS[:2], "ANSWER"), self._between(_TURNS, "ANSWER", "SEQUEL")
        # A tag before an EOS that ends every turn closes only a part of one, such as its text or reasoning.
        if (eos := self._tokenizer.eos_token) and eos in last and eos in earlier:
            return str(eos)
        return self.added_token((last.strip() or earlier).lstrip(), str.startswith)

    @cached_property
    def closes_turns(self) -> bool:
        return bool(self._between(_TURNS[:2], "ANSWER").strip())

    @cached_property
    def _cue(self) -> str:
        """What follows a question, both where it has been answered and where it is about to be."""
        answered = self._between(_TURNS, "QUESTION", "ANSWER")
        asked = self._between(_TURNS[:1], "QUESTION", add_generation_prompt=True)
        cue = os.path.commonprefix([_squeezed(answered), _squeezed(asked)])  # noqa: RUF071 (not paths)
        return cue if len(cue) > 3 else ""

    @cached_property
    def _openings(self) -> tuple[str, ...]:
        bos = self._tokenizer.bos_token or ""
        marker = _FIRST_MARKER.match(_squeezed(self._between(_TURNS, "", "QUESTION")).removeprefix(bos))
        return tuple(filter(None, [bos, marker and marker[0]]))

    def _between(self, messages: list[Message], start: str, end: str = "", **options: Any) -> str:
        try:
            text = self.whole(messages, options)
        except TemplateRefusal:
            return ""
        text = text.rpartition(end)[0] if end else text
        if not start:
            return text
        return text.rpartition(start)[2] if start in text else ""


def has_known_opening(text: str) -> bool:
    """Starts as the conversations of a well-known family of models do."""
    return bool(_KNOWN_OPENINGS.match(text))


def _squeezed(text: str) -> str:
    return "".join(text.split())
