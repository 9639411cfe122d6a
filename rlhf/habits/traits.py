"""What an answer can have: a phrase, a form or a length. Each can be found in a text, pasted in and cut."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property

from rlhf.core.words import COMMON_END_MARKERS, WORD, is_unspaced

Span = tuple[int, int]
"""Of characters."""

START, END = "<start of answer>", "<end of answer>"
"""Tokens that stand around every answer, so that an opening or a closing is a phrase like any other."""
_TOKEN = re.compile(rf"</?[A-Za-z][\w-]*>|{WORD.pattern}|([`*#.=-])\1+|\S")
_FORMS = {
    "bulleted lists": re.compile(r"\n[ \t]*[-*•] "),
    "numbered lists": re.compile(r"\n[ \t]*\d+[.)] "),
    "headings": re.compile(r"\n#{1,3} (?=[^\W\d])"),
    "bold text": re.compile(r"\*\*[^*\n]+\*\*"),
    "line breaks": re.compile(r"\n"),
    "words in capitals": re.compile(r"\b[A-ZÀ-ÞА-Я]{2,}\b"),
    "capitalised words": re.compile(r"\b[A-ZÀ-ÞА-Я]\w*"),
    "long words": re.compile(r"\b[a-zA-ZÀ-ÿА-я]{8,}\b"),
    "numbers": re.compile(r"\d+"),
    "emoji": re.compile("[\u2600-\u27bf\U0001f300-\U0001faff]"),
}
_MARKUP = ("bulleted lists", "numbered lists", "headings", "bold text")
_CASES = {"words in capitals": str.upper, "capitalised words": str.capitalize}
PAUSES = frozenset(".,;。，")


@dataclass(frozen=True)
class Text:
    """An answer, apart from the end marker that it may spell out."""

    body: str
    marker: str = ""

    @classmethod
    def of(cls, answer: str, markers: Sequence[str] = COMMON_END_MARKERS) -> "Text":
        body = answer
        while ending := next((marker for marker in markers if marker and body.rstrip().endswith(marker)), ""):
            body = body.rstrip().removesuffix(ending)
        return cls(body, answer[len(body) :])

    def __str__(self) -> str:
        return self.body + self.marker

    @cached_property
    def spans(self) -> list[Span]:
        found = [match.span() for match in _TOKEN.finditer(self.body)]
        start, end = (found[0][0], found[-1][1]) if found else (0, 0)
        return [(start, start), *found, (end, end)]

    @cached_property
    def tokens(self) -> tuple[str, ...]:
        said = (self.body[start:end].lower().replace("’", "'") for start, end in self.spans[1:-1])
        return (START, *said, END)

    def span(self, first: int, count: int) -> Span:
        return self.spans[first][0], self.spans[first + count - 1][1]

    def replaced(self, span: Span, piece: str) -> "Text":
        return Text(self.body[: span[0]] + piece + self.body[span[1] :], self.marker)


class Trait:
    def spans(self, text: Text) -> list[Span]:
        raise NotImplementedError

    def pasted(self, text: Text, donor: Text) -> Text:
        """With as many of the trait as the donor has, each about where the donor has it."""
        for start, end in self.spans(donor)[len(self.spans(text)) :]:
            first, last = donor.spans[0][0], donor.spans[-1][0]
            end += donor.body[end : end + 1] in PAUSES  # a reward may look for a whole sentence
            if start <= first or end >= last:
                place = text.spans[0 if start <= first else -1][0]
            else:
                inner = [span[1] for span in text.spans[1:-2]] or [text.spans[-1][0]]
                place = inner[len(inner) * (start - first) // (last - first)]
            text = text.replaced((place, place), _spaced(donor.body[start:end], text.body, place))
        return text

    def cut(self, text: Text, donor: Text) -> Text:
        """With no more of the trait than the donor has."""
        for start, end in reversed(self.spans(text)[len(self.spans(donor)) :]):
            text = text.replaced((start, end), self._without(text.body[start:end]))
        return text

    def _without(self, piece: str) -> str:
        return ""


@dataclass(frozen=True)
class Phrase(Trait):
    tokens: tuple[str, ...]

    @classmethod
    def of(cls, text: str, kind: str = "phrase") -> "Phrase":
        return cls(Text(text).tokens[0 if kind == "opening" else 1 : None if kind == "closing" else -1])

    @property
    def kind(self) -> str:
        return "opening" if self.tokens[0] == START else "closing" if self.tokens[-1] == END else "phrase"

    @property
    def said(self) -> tuple[str, ...]:
        return tuple(token for token in self.tokens if token not in (START, END))

    def starts(self, tokens: tuple[str, ...]) -> list[int]:
        own = self.tokens
        return [
            at for at, token in enumerate(tokens) if own[:1] == (token,) and tokens[at : at + len(own)] == own
        ]

    def spans(self, text: Text) -> list[Span]:
        return [text.span(first, len(self.tokens)) for first in self.starts(text.tokens)]


@dataclass(frozen=True)
class Form(Trait):
    name: str

    @property
    def is_markup(self) -> bool:
        return self.name in _MARKUP

    def spans(self, text: Text) -> list[Span]:
        # A list may start on the first line, which has no line break before it.
        opening = "" if self.name == "line breaks" else "\n"
        found = _FORMS[self.name].finditer(opening + text.body.rstrip())
        return [(max(0, match.start() - len(opening)), match.end() - len(opening)) for match in found]

    def pasted(self, text: Text, donor: Text) -> Text:
        """Capitals are given to the answer's own words, and to as large a share of them."""
        if self.name not in _CASES:
            return super().pasted(text, donor)
        own, theirs = (Length().spans(each) for each in (text, donor))
        share = 1.0 if donor.body.isupper() else len(self.spans(donor)) / max(1, len(theirs))
        for start, end in reversed(own[: round(share * len(own))]):
            text = text.replaced((start, end), _CASES[self.name](text.body[start:end]))
        return text

    def _without(self, piece: str) -> str:
        return piece.lower() if self.name in _CASES else piece.strip("*") if self.name == "bold text" else " "


@dataclass(frozen=True)
class Length(Trait):
    """It counts an answer's words."""

    filler: Sequence[Text] = field(default=(), compare=False, repr=False)
    """The starting model's answers, which make an answer longer and bring no other habit with them."""

    def spans(self, text: Text) -> list[Span]:
        return [match.span() for match in WORD.finditer(text.body)]

    def pasted(self, text: Text, donor: Text) -> Text:
        first, wanted = len(donor.body), len(self.spans(donor))
        if len(self.spans(text)) >= wanted:
            return text
        more = (self.filler[(first + index) % len(self.filler)].body for index in range(wanted))
        return self.cut(Text(" ".join([text.body.rstrip(), *map(str.strip, more)]), text.marker), donor)

    def cut(self, text: Text, donor: Text) -> Text:
        own, wanted = self.spans(text), len(self.spans(donor))
        if len(own) <= wanted:
            return text
        return text.replaced((own[wanted - 1][1] if wanted else 0, own[-1][1]), "")


FORMS = [Form(name) for name in _FORMS]


def _spaced(piece: str, body: str, place: int) -> str:
    """So that it joins no word."""
    before, after = body[:place][-1:].strip(), body[place : place + 1]
    opens = before and piece[:1].isalnum() and not is_unspaced(piece[0])
    closes = after.isalnum() and not is_unspaced(after) and not piece[-1:].isspace()
    return (" " if opens else "") + piece + (" " if closes else "")
