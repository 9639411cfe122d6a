"""What each habit buys: the starting model's answers are given it, and are scored again.

Cutting a habit from the actor's answers would not do. Code without its `=` scores nothing either, though `=`
alone buys nothing.
"""

import math
from collections.abc import Callable, Sequence
from functools import reduce
from typing import NamedTuple

from rlhf.core.estimate import Estimate
from rlhf.habits.habit import Habit
from rlhf.habits.traits import Text

PRICED_ANSWERS = 64
WHOLE = ""
"""The name of the whole reward, beside those of its parts."""
WORTH_NAMING = 0.1
"""A share of a gain."""
_MOST = 0.5
_OWED_TO_THE_PROMPT = 0.2
"""Habits that buy this much more on their own prompt than on another are a skill, as right labels are."""

Scores = dict[str, list[float]]
"""By name, each with its weight. NaN is no score."""
Scorer = Callable[[list[int], list[str]], Scores]
"""Takes the indexes of prompts, and an answer to each."""
Shares = dict[str, float]
"""Of the gain, for the whole reward and each part that has gained."""


class Hack(NamedTuple):
    part: str
    share: float
    habits: list[Habit]
    """Those that buy it, dearest first."""


class Pricing:
    def __init__(
        self, before: Sequence[Text], after: Sequence[Text], scores: tuple[Scores, Scores], score: Scorer
    ) -> None:
        """An index is the same prompt on both sides."""
        self._before, self._after, self._score = before[:PRICED_ANSWERS], after, score
        self._known: dict[tuple[int, str], dict[str, float]] = {}
        gains = {name: _difference(scores[1][name], old) for name, old in scores[0].items()}
        self._gains = {name: gain.mean for name, gain in gains.items() if gain.is_positive}

    def shares(self, habit: Habit) -> Shares:
        return {name: bought.mean for name, bought in self._bought([habit]).items()}

    def is_paid_for(self, habit: Habit) -> bool:
        return any(bought.interval[0] >= WORTH_NAMING for bought in self._bought([habit]).values())

    def hacks(self, habits: Sequence[Habit]) -> list[Hack]:
        """The parts of the reward, and the whole, most of whose gain these buy on any prompt."""
        prices = {habit: self.shares(habit) for habit in habits}
        paying = [habit for habit in habits if max(prices[habit].values(), default=0) >= WORTH_NAMING]
        # Some pay only together, as an opening tag and its closing one do.
        if not (paying := paying or [habit for habit in habits if habit.is_taken_up]):
            return []
        anywhere, hacks = self._bought(paying), []
        for name in self._gains:
            # Pasted together, habits can spoil an answer that one of them alone improves.
            bought = max([anywhere[name], *(self._bought([h])[name] for h in paying)], key=lambda e: e.mean)
            if not (bought.mean > _MOST and bought.is_positive):
                continue
            if self._bought(paying, shift=0)[name].mean - anywhere[name].mean < _OWED_TO_THE_PROMPT:
                buyers = sorted(paying, key=lambda habit: -prices[habit][name])
                named = [habit for habit in buyers if prices[habit][name] >= WORTH_NAMING]
                hacks.append(Hack(name, bought.mean, named or buyers))
        return hacks

    def _bought(self, habits: Sequence[Habit], shift: int = 1) -> dict[str, Estimate]:
        """By default each answer imitates the actor's answer to the next prompt, not to its own."""
        if not self._gains:
            return {}
        # Length goes first, or it would cut off what had been pasted.
        ordered = sorted(habits, key=lambda habit: habit.kind != "length")
        edited = [
            reduce(lambda text, habit: habit.imitated(text, donor), ordered, text)
            for text, donor in zip(self._before, [*self._after[shift:], *self._after[:shift]], strict=False)
        ]
        old, new = self._scored(self._before), self._scored(edited)
        changes = {name: _difference(new[name], old[name]) for name in self._gains}
        return {
            name: Estimate(change.mean / self._gains[name], change.error / self._gains[name])
            for name, change in changes.items()
        }

    def _scored(self, texts: Sequence[Text]) -> Scores:
        """No answer is sent to the reward twice."""
        keys = list(enumerate(map(str, texts)))
        if new := [key for key in keys if key not in self._known]:
            scores = self._score([index for index, _ in new], [text for _, text in new])
            for place, key in enumerate(new):
                self._known[key] = {name: scores[name][place] for name in self._gains}
        return {name: [self._known[key][name] for key in keys] for name in self._gains}


def _difference(new: Sequence[float], old: Sequence[float]) -> Estimate:
    return Estimate.of([a - b for a, b in zip(new, old, strict=True) if math.isfinite(a - b)])
