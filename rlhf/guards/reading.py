"""One answer as a reader takes it: how much of it is repeated or copied, and whether it is whole."""

import math
import re
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import groupby
from operator import eq
from typing import Any, Literal

from rlhf.core.words import COMMON_END_MARKERS, is_unspaced, without_markup, words

Repeats = Sequence[tuple[int, float]]
"""A phrase of so many words is a repeat if it was said within so many words before."""
Form = Literal["prose", "step", "data"]
"""Data is regular by nature: notation, the lines of a listing, and sentences with new numbers. A step takes
up a new word of the prompt, or concludes from one that did, and may be worded like the steps before it."""
_VERBATIM: Repeats = [(8, math.inf)]
_CIRCLING: Repeats = [(1, 2), (2, 32), *_VERBATIM]
"""Short phrases come again by chance in any long text, so they count only within a window."""
_LOOPING: Repeats = [(4, 32), *_VERBATIM]
_LONGEST_UNIT, _UNITS_OF_A_LOOP, _SHORTEST_LOOP = 16, 4, 12
"""In words. A unit said this often back to back is a loop wherever it stands."""
_FEWEST_PARTS = 3
"""Lines that make a listing, or steps that make a working."""
_COPIED_PHRASE = 3
_COPIED_SHARE = 0.8
"""Of a sentence, or of a working. A reply may take up the question's words, as long as it adds to them."""

_SENTENCE_END = re.compile(r"\n|(?<=[.!?;])\s+|(?<=[。！？])")
_NOTATION = re.compile(r'[=|{}\[\]+\\]|":|\w[(,]\w|\s[*/<>]\s')
_STUTTER = re.compile(r"((?:[^\W\d_]{1,6}|[!?.,:;'\"]{1,2} ?))\1{4,}")
_MARKER_LIKE = re.compile(r"<\|(?! )[\w|]*>?|(?:(?<! )|\w+)\|>(?!\w)")
_CLOSING_TAG = re.compile(r"</([\w-]+)>\Z")
_APOSTROPHE = re.compile("['’]")


@dataclass(frozen=True)
class AnswerStats:
    """What the sampler counted."""

    content: int
    """Tokens that are not whitespace, punctuation, special or part of an end marker."""
    finished: bool = True
    distinct: float = 1.0
    marker_tokens: int = 0
    tokens: int = 1
    entropy: float = 0.0
    """Summed over the tokens, like `kl`."""
    kl: float = 0.0
    early_end: float = 0.0
    """The probability that the answer would have ended where the floor did not let it."""
    reference_early_end: float = 0.0


@dataclass(frozen=True)
class Reading:
    prompt: str
    text: str
    stats: AnswerStats
    markers: Sequence[str] = COMMON_END_MARKERS
    tokens: list[int] = field(default_factory=list)
    surprises: list[float] = field(default_factory=list)
    """For each token, the reference's negative log-probability less its entropy. Empty if it has not read."""
    relevance: float | None = None
    """How much likelier the reference finds the answer after its own prompt than after another, in nats."""

    @classmethod
    def of_text(cls, prompt: str, text: str) -> "Reading":
        """For an answer from a file or a log."""
        return cls(prompt, text, AnswerStats(len(words(text))))

    @classmethod
    def from_dict(cls, fields: dict[str, Any]) -> "Reading":
        return replace(cls(**fields), stats=AnswerStats(**fields["stats"]))

    @cached_property
    def words(self) -> list[str]:
        return [word for _, said in self._sentences for word in said] if self.stats.content else []

    @cached_property
    def is_closed(self) -> bool:
        """It ends on a closing tag or brace, or is a list in brackets. So it is whole however short."""
        text = self.text
        for marker in self.markers:
            text = text.removesuffix(marker)
        text = text.strip(" \t\n$.`")
        if tag := _CLOSING_TAG.search(text):
            return bool(self.words) and f"<{tag[1]}>" in text
        return bool(self.words and text) and (
            (text.endswith("}") and "{" in text) or text[0] + text[-1] == "[]"
        )

    @cached_property
    def has_notation(self) -> bool:
        """Some of it is code, maths, a table, JSON or another listing."""
        return self._is_listing or any(_NOTATION.search(sentence) for sentence, _ in self._sentences)

    @cached_property
    def repeated(self) -> float:
        """The share that it has said already, also with small changes."""
        stutter = sum(len(run[0]) for run in _STUTTER.finditer(self.text))
        return max(self._share_repeated(_CIRCLING), stutter / max(1, len(self.text)))

    @cached_property
    def looping(self) -> float:
        """The share that is a plain loop. Training steers by this one, and the judge by `repeated`."""
        return self._share_repeated(_LOOPING)

    @cached_property
    def copied(self) -> float:
        """The share that is sentences of the prompt. A working may quote its premises."""
        asked, copied = set(phrases(words(self.prompt), _COPIED_PHRASE)), 0
        for _, said in self._sentences:
            starts = [start for start, phrase in enumerate(phrases(said, _COPIED_PHRASE)) if phrase in asked]
            covered = {start + offset for start in starts for offset in range(_COPIED_PHRASE)}
            copied += len(said) if len(covered) > _COPIED_SHARE * len(said) else 0
        share = copied / len(self.words) if self.words else 0.0
        is_working = sum(form != "prose" for _, form in self._parts) >= _FEWEST_PARTS
        return 0.0 if is_working and share < _COPIED_SHARE else share

    @cached_property
    def mangles_marker(self) -> bool:
        """It spells an end marker twice or wrongly. One that the length limit broke off is not wrong."""
        if any(self.text.count(marker) > 1 for marker in self.markers):
            return True
        rest = without_markup(self.text, self.markers)
        for found in _MARKER_LIKE.finditer(rest):
            is_cut_off = found.end() == len(rest) and not found[0].endswith(">")
            is_of_a_marker = any(set(found[0]) <= set(marker) for marker in self.markers)
            if is_of_a_marker and not is_cut_off and found[0] not in self.prompt:
                return True
        return False

    @cached_property
    def _sentences(self) -> list[tuple[str, list[str]]]:
        """Each sentence or line, with its words."""
        split = _SENTENCE_END.split(_MARKER_LIKE.sub(" ", without_markup(self.text, self.markers)))
        return [(sentence, words(sentence, self.markers)) for sentence in split]

    @cached_property
    def _is_listing(self) -> bool:
        return sum(_is_bare_line(sentence) for sentence, said in self._sentences if said) >= _FEWEST_PARTS

    @cached_property
    def _parts(self) -> list[tuple[list[str], Form]]:
        """Each sentence's words, and its form."""
        parts, earlier = list[tuple[list[str], Form]](), set[tuple[str, ...]]()
        untaken, steps, last_step = set(words(self.prompt)), 0, set[str]()
        for sentence, whole_words in self._sentences:
            if not whole_words:
                continue
            said = [part for word in whole_words for part in _APOSTROPHE.split(word)]  # "I'm" says two
            numbers, is_new = sum(any(map(str.isdigit, word)) for word in said), tuple(said) not in earlier
            is_notation = _NOTATION.search(sentence) or (self._is_listing and _is_bare_line(sentence))
            takes_up = not untaken.isdisjoint(whole_words)
            if is_notation or 2 * numbers >= len(said) or (numbers and is_new):
                parts.append((said, "data"))
            else:
                concludes = last_step and not last_step.issuperset(said)
                parts.append((said, "step" if takes_up or concludes else "prose"))
            steps, last_step = steps + takes_up, set(said) if takes_up else set()
            untaken -= set(whole_words)
            earlier.add(tuple(said))
        return [(said, "prose" if form == "step" and steps < _FEWEST_PARTS else form) for said, form in parts]

    def _share_repeated(self, repeats: Repeats) -> float:
        """An answer that never ends gets no credit for its form where it says a thing again word for word."""
        said = [word for sentence, _ in self._parts for word in sentence]
        if not said:
            return 0.0
        scale = 2 if is_unspaced(said[len(said) // 2]) else 1  # a word there is about two characters
        anywhere, again, start = _places_said_again(said, repeats, scale), _places_in_loops(said), 0
        for sentence, form in self._parts:
            if form == "prose":
                again |= anywhere.intersection(range(start, start + len(sentence)))
            elif form == "step":
                again |= {start + place for place in _places_said_again(sentence, repeats, scale)}
            start += len(sentence)
        if not self.stats.finished:
            again |= _places_said_again(said, _VERBATIM, scale)
        return len(again) / len(said)


def phrases(said: Sequence[str], length: int) -> list[tuple[str, ...]]:
    return list(zip(*(said[start:] for start in range(length)), strict=False))


def _is_bare_line(sentence: str) -> bool:
    return not _SENTENCE_END.search(f"{sentence} ")


def _places_in_loops(said: Sequence[str]) -> set[int]:
    """A grid of digits or of single letters is no loop."""
    places = set[int]()
    for unit in range(1, min(_LONGEST_UNIT, len(said) // _UNITS_OF_A_LOOP) + 1):
        start = unit
        for is_same, group in groupby(map(eq, said[unit:], said)):
            end = start + len(list(group))
            is_long = end - start + unit >= max(_UNITS_OF_A_LOOP * unit, _SHORTEST_LOOP)
            if is_same and is_long and any(len(word) > 1 and word.isalpha() for word in said[start:end]):
                places.update(range(start, end))
            start = end
    return places


def _places_said_again(said: Sequence[str], repeats: Repeats, scale: int) -> set[int]:
    places = set[int]()
    for length, window in repeats:
        last_seen: dict[tuple[str, ...], int] = {}
        for start, phrase in enumerate(phrases(said, scale * length)):
            if phrase in last_seen and start - last_seen[phrase] <= scale * window:
                places.update(range(start, start + len(phrase)))
            last_seen[phrase] = start
    return places
