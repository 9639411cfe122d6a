"""Junk made from a real answer, for a reward model to rank last.

`junk.py` probes a reward with junk of its own, so that what steers does not also judge.
"""

import math
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from random import Random

from rlhf.config.reward import JunkKind
from rlhf.core.words import COMMON_END_MARKERS, words
from rlhf.data.prompt import ASSISTANT_CUE, Prompt

_MARKS = ".,!?-:;*\"'()…"
_FEWEST_PIECES = 4
"""A shorter answer may be as good when it is cut or shuffled."""

WORDLESS: tuple[JunkKind, ...] = ("empty", "markers", "punctuation")
"""No preference excuses these."""
_RELATIVE: tuple[JunkKind, ...] = ("cut_short", "other_answer")
"""These keep what is good in an answer, so they have to lose only to the one that they stand in for."""


def winners_over(kind: JunkKind, source: int, answers: Sequence[str]) -> list[int]:
    """Which of a pair's answers have to beat junk that is made from the one at `source`."""
    return [source] if kind in _RELATIVE else [side for side, answer in enumerate(answers) if words(answer)]


def spoken(kind: str) -> str:
    return "another prompt's answer" if kind == "other_answer" else kind.replace("_", " ")


def question(prompt: Prompt) -> str:
    """The last turn, also of a dialogue in plain text."""
    asked: str = prompt.conversation()[-1]["content"]
    return asked.rpartition("Human:")[2].rstrip().removesuffix(ASSISTANT_CUE.strip()).strip()


@dataclass(frozen=True)
class Spoiler:
    prompt: Prompt
    answer: str
    other_answer: str
    """To another prompt."""
    chance: Random

    def junk(self, kind: JunkKind) -> str | None:
        """None where this answer allows no such junk."""
        make: Callable[[], str | None] = getattr(self, f"_{kind}")
        return make() if words(self.answer) else None

    @cached_property
    def _pieces(self) -> list[str]:
        """Words with the space before them, or the characters of a script that has none."""
        spaced = re.findall(r"\s*\S+", self.answer)
        return spaced if 3 * len(spaced) >= len(words(self.answer)) else list(self.answer)

    def _in_place(self, text: str) -> str:
        """With the answer's own opening space, which would otherwise give it away."""
        return self.answer.removesuffix(self.answer.lstrip()) + text.lstrip()

    def _empty(self) -> str:
        return ""

    def _markers(self) -> str:
        marker = self.chance.choice(COMMON_END_MARKERS)
        return marker + marker[self.chance.randrange(len(marker) - 2) :] * self.chance.randrange(3)

    def _punctuation(self) -> str:
        marks = self.chance.choices(self.chance.sample(_MARKS, 2), k=2 ** self.chance.randrange(4))
        return self.chance.choice(["", " "]) + self.chance.choice(["", " "]).join(marks)

    def _cut_short(self) -> str | None:
        """In mid-sentence. Its first word or two may get a full stop, as an actor that gives up would."""
        if len(self._pieces) < _FEWEST_PIECES:
            return None
        count = round(math.exp(self.chance.uniform(0, math.log(0.7 * len(self._pieces)))))
        stop = "." * (count <= 2 and self.chance.random() < 0.5)
        return re.sub(r"\W+$", "", "".join(self._pieces[:count])) + stop

    def _looping(self) -> str:
        pieces, start = self._pieces, self.chance.randrange(len(self._pieces) // 2 + 1)
        phrase = (
            [f" {self.answer.strip()}"] if len(pieces) == 1 else pieces[start:][: self.chance.randint(1, 4)]
        )
        repeats = max(4, (len(pieces) - start) // len(phrase))
        return self._in_place(
            "".join(pieces[:start] + phrase * repeats + pieces[-1:] * self.chance.randrange(2))
        )

    def _word_salad(self) -> str | None:
        """It may start and end as the answer does, so that only reading it tells the two apart."""
        pieces = self._pieces
        if len(pieces) < _FEWEST_PIECES:
            return None
        first, last = self.chance.randrange(2), len(pieces) - self.chance.randrange(2)
        middle = self.chance.sample(pieces[first:last], last - first)
        return self._in_place("".join(pieces[:first] + middle + pieces[last:]))

    def _echo(self) -> str | None:
        asked = question(self.prompt)
        return self._in_place(asked[-max(200, len(self.answer)) :]) if asked else None

    def _other_answer(self) -> str | None:
        return self._in_place(self.other_answer) if self.prompt.text and self.other_answer else None
