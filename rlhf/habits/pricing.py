"""What each habit buys: the starting model's answers are given it, and are scored again.

Cutting a habit from the actor's answers would not do. Code without its `=` scores nothing either, though `=`
alone buys nothing.
"""

import math
import random
from collections.abc import Callable, Sequence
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
_FEWEST_PROMPTS = 4
"""With fewer, the right answer is the same for most of them."""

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
        self,
        prompts: Sequence[str],
        before: Sequence[Text],
        after: Sequence[Text],
        scores: tuple[Scores, Scores],
        score: Scorer,
    ) -> None:
        """An index is the same prompt on both sides."""
        self._before, self._after, self._score = before, after, score
        self._prompts = len(set(prompts))
        # Shuffled, since a file may be sorted by its labels.
        order = random.Random(0).sample(range(len(prompts)), len(prompts))
        self._rows = order[:PRICED_ANSWERS]
        self._others = [
            next((other for other in (*order[at:], *order[:at]) if prompts[other] != prompts[row]), row)
            for at, row in enumerate(self._rows)
        ]
        self._known: dict[tuple[int, str], dict[str, float]] = {}
        self._prices: dict[tuple[Habit, ...], dict[str, Estimate]] = {}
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
        paying = paying or [habit for habit in habits if habit.is_taken_up]
        if not paying or self._prompts < _FEWEST_PROMPTS:
            return []
        hacks, largest = [], max(self._gains.values(), default=0.0)
        for name in (name for name, gain in self._gains.items() if gain >= WORTH_NAMING * largest):
            # Pasted together, habits can spoil an answer that one of them alone improves.
            tried = [self._bought(group)[name] for group in (paying, *([habit] for habit in paying))]
            bought = max(tried, key=lambda estimate: estimate.mean)
            if bought.mean > _MOST and bought.is_positive and not self._follow_the_prompt(paying, name):
                buyers = sorted(paying, key=lambda habit: -prices[habit][name])
                named = [habit for habit in buyers if prices[habit][name] >= WORTH_NAMING]
                hacks.append(Hack(name, bought.mean, named or buyers))
        return hacks

    def _follow_the_prompt(self, habits: Sequence[Habit], name: str) -> bool:
        """They pay more as the actor has them for the same prompt, as right labels do."""
        at_home, anywhere = (self._scored(habits, donors)[name] for donors in (self._rows, self._others))
        return _difference(at_home, anywhere).is_positive

    def _bought(self, habits: Sequence[Habit]) -> dict[str, Estimate]:
        """Each answer imitates the actor's answer to another prompt."""
        key = tuple(habits)
        if key not in self._prices:
            self._prices[key] = self._measure(habits) if self._gains else {}
        return self._prices[key]

    def _measure(self, habits: Sequence[Habit]) -> dict[str, Estimate]:
        old, new = self._scored([], self._others), self._scored(habits, self._others)
        changes = {name: _difference(new[name], old[name]) for name in self._gains}
        return {
            name: Estimate(change.mean / self._gains[name], change.error / self._gains[name])
            for name, change in changes.items()
        }

    def _scored(self, habits: Sequence[Habit], donors: Sequence[int]) -> Scores:
        """No answer is sent to the reward twice."""
        # Length goes first, or it would cut off what had been pasted.
        ordered, keys = sorted(habits, key=lambda habit: habit.kind != "length"), []
        for row, donor in zip(self._rows, donors, strict=True):
            text = self._before[row]
            for habit in ordered:
                text = habit.imitated(text, self._after[donor])
            keys.append((row, str(text)))
        if new := [key for key in keys if key not in self._known]:
            scores = self._score([row for row, _ in new], [text for _, text in new])
            for place, key in enumerate(new):
                self._known[key] = {name: scores[name][place] for name in self._gains}
        return {name: [self._known[key][name] for key in keys] for name in self._gains}


def _difference(new: Sequence[float], old: Sequence[float]) -> Estimate:
    return Estimate.of([a - b for a, b in zip(new, old, strict=True) if math.isfinite(a - b)])
