"""The text that is learned for an assistant's turn, checked against the turn.

A template renders the turn with stand-ins for its answer and its reasoning. They show exactly what the
template keeps, and it cannot strip or split the real text, which takes their place afterwards.
"""

import os
import re
from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, NamedTuple

from rlhf.data.cells import is_empty
from rlhf.data.prompt import Message, is_prefilled
from rlhf.data.template import Template, TemplateRefusal
from rlhf.data.turns import REASONING_FIELDS, calls_of, says_something

_ANSWER, _REASONING, _RESULT = "ANSWERq7zx", "REASONINGq7zx", "RESULTq7zx"
_CALL = "CALL{}x{}q7zx"
_CALL_KEYS = ("name", "arguments", "id", "type", "index")
_STAND_IN = re.compile(f"{_ANSWER}|{_REASONING}")
_OPEN, _CLOSE = "<think>", "</think>"
_INLINE = re.compile(r"(\s*<think>\s*|)((?:(?!<think>).)*?)(\s*</think>\s*)", re.DOTALL)
_USUAL_TAGS = f"{_OPEN}\n", f"\n{_CLOSE}\n\n"
_UNFINISHED_TAG = re.compile(r"[<\[][^<>\[\]]*\Z")
_OTHER_TEMPLATE = "give the tokenizer a template that does"


class Unlearnable(Exception):
    """Its text goes on from "Left out 3 rows"."""


class Target(NamedTuple):
    text: str
    end: int | None
    """The token after it. None for the one that ends any turn."""


@dataclass(frozen=True)
class _Said:
    answer: str
    reasoning: str = ""
    tags: tuple[str, str] = _USUAL_TAGS

    @classmethod
    def of(cls, turn: Message, opening: str, knows_tags: bool = False) -> "_Said":
        """Tags stay in the answer unless the template, the prompt or the turn knows of reasoning."""
        answer, tags, thoughts = turn["content"], _USUAL_TAGS, _thoughts(turn)
        is_open, opens = opening.rstrip().endswith(_OPEN), answer.lstrip().startswith(_OPEN)
        if is_open or (opens and (knows_tags or thoughts)):
            if _CLOSE in answer and (inline := _INLINE.match(answer)):
                answer, tags = answer[inline.end() :], (inline[1] or tags[0], inline[3])
                thoughts.append(inline[2].strip())
                if not (any(thoughts) or says_something(answer) or calls_of(turn)):
                    raise Unlearnable("with an empty answer after empty reasoning")
            elif opens:
                raise Unlearnable(f"with a {_OPEN} that is not closed; add {_CLOSE} and the answer")
        return cls(answer, "\n\n".join(dict.fromkeys(filter(None, thoughts))), tags)

    @property
    def answer_stand_in(self) -> str:
        """With the answer's outer space, for a template to trim."""
        core = self.answer.strip()
        return self.answer.replace(core, _ANSWER) if core else self.answer

    def thought(self, opening: str) -> str:
        """The reasoning's stand-in between its tags, of which the prompt may have written the first."""
        first = "" if opening.rstrip().endswith(_OPEN) else self.tags[0]
        return first + _REASONING + self.tags[1]

    def put_into(self, text: str) -> str:
        real = {_ANSWER: self.answer.strip(), _REASONING: self.reasoning}
        return _STAND_IN.sub(lambda found: real[found[0]], text)


def _thoughts(turn: Message) -> list[str]:
    """False says that there is no reasoning."""
    given = {name: turn[name] for name in REASONING_FIELDS if turn.get(name)}
    for name, value in given.items():
        if not isinstance(value, str):
            raise Unlearnable(f"whose '{name}' is not text; write the reasoning as text, or remove the field")
    return [text.strip() for text in given.values()]


def _check_calls(turn: Message) -> None:
    """A template writes whatever it finds under `arguments`, and nothing if they are under another name."""
    for call in calls_of(turn):
        if not call.get("name"):
            raise Unlearnable("with a tool call that has no name; write it as OpenAI's API does")
        if not isinstance(arguments := call.get("arguments"), dict | None):
            raise Unlearnable(
                "with a tool call whose arguments are no JSON object; write them as a whole one"
            )
        others = [key for key, value in call.items() if key not in _CALL_KEYS and not is_empty(value)]
        if others and not arguments:
            raise Unlearnable(f"with a tool call that has '{others[0]:.40}' and no 'arguments'; rename it")


def untemplated(turn: Message, opening: str) -> str:
    """After a prompt that no template wrote, or one that has begun the answer."""
    if calls_of(turn):
        raise Unlearnable("with a tool call and no chat template to write it; give the tokenizer one")
    said = _Said.of(turn, opening)
    return said.put_into(said.thought(opening) + said.answer_stand_in) if said.reasoning else turn["content"]


def templated(
    template: Template, asked: list[Message], turn: Message, opening: str, options: dict[str, Any]
) -> Target:
    """What follows `opening`, which is the prompt that the template makes of `asked`."""
    if asked[-1]["role"] == "tool":
        other = [*asked[:-1], asked[-1] | {"content": _RESULT}]
        if template.prompt(other, options) == opening and _RESULT not in opening:
            raise Unlearnable(
                f"with a tool's result that the chat template does not write; {_OTHER_TEMPLATE}"
            )
    _check_calls(turn)
    rendering = _Rendering(template, asked, turn, opening, options)
    text, end = rendering.ended(rendering.checked(rendering.text()))
    return Target(rendering.said.put_into(text), end)


class _Rendering:
    def __init__(
        self, template: Template, asked: list[Message], turn: Message, opening: str, options: dict[str, Any]
    ) -> None:
        self._template, self._opening, self._options = template, opening, options
        self._asked, self._calls = asked, calls_of(turn)
        self._turn = {name: value for name, value in turn.items() if name not in REASONING_FIELDS}
        self._begun: str | None = None
        if is_prefilled(asked):
            if calls_of(asked[-1]):
                raise Unlearnable("in which an answer follows a tool call with no result; add the result")
            self._asked, self._begun = asked[:-1], asked[-1]["content"]
            self.said = _Said(untemplated(turn | {"tool_calls": []}, opening))
        else:
            self.said = _Said.of(turn, opening, knows_tags=template.has_option("think>"))

    def text(self) -> str:
        """With the stand-ins."""
        said, answer = self.said, self.said.answer_stand_in
        if not said.reasoning and (text := self._after_opening(self._whole(answer))) is not None:
            return text
        if self._begun is not None:
            return self._from_answer(answer)
        # Also with no reasoning: the prompt may have opened its place, which then has to be closed.
        wholes = []
        for whole in self._with_reasoning(answer):
            if (text := self._after_opening(whole)) is not None and _REASONING in text:
                return text
            wholes.append(whole)
        is_open = self._opening.rstrip().endswith(_OPEN)
        if not said.reasoning and not is_open:
            return self._from_answer(answer)
        if not is_open and (wholes or self._opening.rstrip().endswith(_CLOSE)):
            switch = "enable_thinking" if self._template.has_option("enable_thinking") else "thinking"
            raise Unlearnable(
                "with reasoning, for which the chat template's prompt leaves no room; turn it on, as with "
                f"data.template_options.{switch}=true"
            )
        # The template strips reasoning, or knows none: it goes in front of the answer.
        text = self._after_opening(self._whole(answer or _ANSWER))
        if text is None or _CLOSE in text:
            text = self._from_answer(answer or _ANSWER)
        return text.replace(_ANSWER, said.thought(self._opening) + _ANSWER)

    def checked(self, text: str) -> str:
        names = Counter(str(call["name"]) for call in self._calls)
        for call in self._calls:
            if isinstance(arguments := call.get("arguments"), dict):
                names.update(key for key in arguments if re.fullmatch(r"\w+", str(key), re.ASCII))
        if any(text.count(name) < count for name, count in names.items()) or self._drops_a_call():
            raise Unlearnable(f"with a tool call that the chat template does not write; {_OTHER_TEMPLATE}")
        parts = ("answer", _ANSWER, self.said.answer.strip()), ("reasoning", _REASONING, self.said.reasoning)
        for name, stand_in, real in parts:
            if real and text.count(stand_in) != 1:
                raise Unlearnable(f"whose {name} the chat template does not write once; {_OTHER_TEMPLATE}")
        return text

    def ended(self, text: str) -> tuple[str, int | None]:
        """Up to the token that the template ends this turn with, and that token."""
        template = self._template
        parts = [_ANSWER, _REASONING, *(str(call["name"]) for call in self._calls)]
        last = max(text.rfind(part) for part in parts)
        if template.closing and (at := text.find(template.closing, last)) >= 0:
            return text[:at], None
        if not self._calls:
            return text.rstrip(), None
        if template.closes_turns:
            found = template.added_token(text.rstrip(), str.endswith)
            return text.rstrip().removesuffix(found), template.added_tokens.get(found)
        # Its turns end where the next begins, and after a call that is the result.
        whole = self._whole(self.said.answer_stand_in)
        followed = self._whole(self.said.answer_stand_in, {"role": "tool", "content": _RESULT})
        found = template.added_token(followed.removeprefix(whole).lstrip(), str.startswith)
        return text.rstrip(), template.added_tokens.get(found) if followed.startswith(whole) else None

    def _drops_a_call(self) -> bool:
        """Or an argument. Unlike a stand-in, a real name may be a part of the template's own words."""
        calls, stand_ins = [], []
        for number, call in enumerate(self._calls):
            values = list((call.get("arguments") or {}).values())
            name, *keys = (_CALL.format(number, at) for at in range(1 + len(values)))
            other = call | {"name": name, "arguments": dict(zip(keys, values, strict=True))}
            calls.append({"id": f"call{number:05}", "type": "function", "function": other} | other)
            stand_ins += [name, *keys]
        try:
            whole = self._whole(self.said.answer_stand_in, tool_calls=calls) if calls else ""
        except TemplateRefusal:  # it may look the names up among the tools
            return False
        return not all(stand_in in whole for stand_in in stand_ins)

    def _whole(self, content: str, *following: Message, **fields: Any) -> str:
        turn = self._turn | {"content": (self._begun or "") + content} | fields
        return self._template.whole([*self._asked, turn, *following], self._options)

    def _with_reasoning(self, answer: str) -> Iterator[str]:
        """Each way in which the template writes reasoning itself."""
        ways = [(answer, {name: _REASONING}) for name in REASONING_FIELDS if self._template.has_option(name)]
        if self._template.has_option("think>"):
            ways.append((self.said.thought("") + answer, {}))
        for content, fields in ways:
            with suppress(TemplateRefusal):
                whole = self._whole(content, **fields)
                # Tags that stay in the text beside the template's own would be learned twice.
                before = whole.partition(_REASONING)[0].rstrip().removesuffix(_OPEN)
                if whole.count(_REASONING) == 1 and not before.rstrip().endswith((_OPEN, _CLOSE)):
                    yield whole

    def _after_opening(self, whole: str) -> str | None:
        if whole.startswith(self._opening):
            return whole.removeprefix(self._opening)
        stem = self._opening.rstrip()
        return whole.removeprefix(stem).lstrip() if whole.startswith(stem) else None

    def _from_answer(self, answer: str) -> str:
        """From where an answer's text would begin, for a template that words an answered prompt otherwise."""
        plain = {"role": "assistant", "content": (self._begun or "") + _ANSWER}
        head = self._template.whole([*self._asked, plain], self._options).partition(_ANSWER)[0]
        whole = self._whole(answer)
        shared = os.path.commonprefix([head, whole])  # noqa: RUF071 (not paths)
        return whole.removeprefix(shared if shared == head else _UNFINISHED_TAG.sub("", shared))
