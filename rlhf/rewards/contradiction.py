"""Which kinds of junk contradict the pairs, and the weight that is left to them.

If the shorter answer is always chosen, then "a long answer beats a short one shuffled" is a reversed label
to a model that cannot yet see the shuffling, and training on it unlearns the pairs.
"""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from itertools import pairwise
from random import Random
from statistics import fmean, geometric_mean
from typing import NamedTuple

from rlhf.config.reward import JunkKind
from rlhf.core.estimate import wilson_interval
from rlhf.core.words import words
from rlhf.data.prompt import Prompt
from rlhf.rewards.spoiling import WORDLESS, Spoiler, question, spoken, winners_over

_CLEAR_MAJORITY = 0.6
"""A trait has to win more of the pairs than this, beyond doubt."""
_LOWEST_ODDS = 0.01
_LOWEST_WEIGHT = 0.05
"""The junk that the pairs favour is what RL will find, so no kind is given up."""
_SPOILED_PAIRS = 200

Pair = Sequence[tuple[Prompt, str]]
"""The chosen answer and the rejected one, each after its prompt."""


def _shortness(prompt: Prompt, answer: str) -> float:
    return -sum(map(len, words(answer)))


def _open_end(prompt: Prompt, answer: str) -> float:
    return bool(re.search(r"\w\s*$", answer))


def _copying(prompt: Prompt, answer: str) -> float:
    asked, own = set(pairwise(words(question(prompt)))), list(pairwise(words(answer)))
    return fmean(both in asked for both in own) if own else 0.0


Trait = Callable[[Prompt, str], float]
TRAITS: dict[str, Trait] = {
    "is shorter": _shortness,
    "has no closing punctuation": _open_end,
    "copies more of the prompt": _copying,
}
"""What junk shares with some good answers. Being long is not here: pairs that pay for it invite loops."""


class Preference(NamedTuple):
    trait: str
    share: float
    """Of the pairs whose answers differ in the trait, those that choose the one with more."""
    pairs: int

    def odds(self, prompt: Prompt, real: str, junk: str) -> float:
        """Those of the real answer, by the pairs, if they favour the junk. Otherwise 1."""
        measure = TRAITS[self.trait]
        is_favoured = measure(prompt, junk) > measure(prompt, real)
        return max(_LOWEST_ODDS, (1 - self.share) / self.share) if is_favoured else 1.0


@dataclass(frozen=True)
class Contradictions:
    preferences: list[Preference] = field(default_factory=list)
    weights: dict[JunkKind, float] = field(default_factory=dict)
    """The share of its weight that a kind keeps. One that is not listed keeps all."""

    def weight(self, kind: JunkKind) -> float:
        return self.weights.get(kind, 1.0)

    @property
    def statement(self) -> str:
        if not self.weights:
            return ""
        seen = ", and ".join(
            f"{trait} in {share:.0%} of {pairs:,} pairs that differ in that"
            for trait, share, pairs in self.preferences
        )
        kept = ", ".join(f"{spoken(kind)} {weight:.0%}" for kind, weight in self.weights.items())
        return (
            f"The chosen answer {seen}. Junk that contradicts this keeps only part of its weight: {kept}. "
            "reward.junk_yields=false keeps all of it, at a cost in accuracy."
        )


def contradictions_of(pairs: Sequence[Pair], kinds: Sequence[JunkKind]) -> Contradictions:
    """`pairs` are in random order. A kind's weight is the geometric mean of the odds in its contests."""
    preferences = [found for trait in TRAITS if (found := _preference(trait, pairs))]
    if not preferences:
        return Contradictions()
    odds = {kind: _odds(kind, pairs, preferences) for kind in kinds if kind not in WORDLESS}
    weights = {kind: round(geometric_mean(own), 2) for kind, own in odds.items() if own}
    lowered = {kind: max(_LOWEST_WEIGHT, weight) for kind, weight in weights.items() if weight < 1}
    return Contradictions(preferences, lowered)


def _preference(trait: str, pairs: Sequence[Pair]) -> Preference | None:
    measure = TRAITS[trait]
    differing = [pair for pair in pairs if measure(*pair[0]) != measure(*pair[1])]
    if not differing:
        return None
    share, shorter = _win_rate(measure, differing), _win_rate(_shortness, differing)
    # The other traits come with length, so they have to explain the choices better than it does.
    by_length = 0.0 if measure is _shortness else max(shorter, 1 - shorter)
    is_clear = wilson_interval(share, len(differing))[0] > max(_CLEAR_MAJORITY, by_length)
    return Preference(trait, share, len(differing)) if is_clear else None


def _win_rate(measure: Trait, pairs: Sequence[Pair]) -> float:
    leads = (measure(*chosen) - measure(*rejected) for chosen, rejected in pairs)
    return fmean(0.5 if lead == 0 else lead > 0 for lead in leads)


def _odds(kind: JunkKind, pairs: Sequence[Pair], preferences: list[Preference]) -> list[float]:
    """One for each contest of this kind, made as in training from either side in turn."""
    found = []
    for index, pair in enumerate(pairs[:_SPOILED_PAIRS]):
        source, answers = index % 2, [answer for _, answer in pair]
        junk = Spoiler(*pair[source], pairs[index - 1][source][1], Random(index)).junk(kind)
        if junk is not None:
            winners = winners_over(kind, source, answers)
            found += [min(own.odds(*pair[winner], junk) for own in preferences) for winner in winners]
    return found
