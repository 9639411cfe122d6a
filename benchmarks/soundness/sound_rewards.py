"""Rewards that a sensible person would train with: bounded, and met by ordinary sentences."""

import re

from benchmarks.soundness.scenario import Reward
from benchmarks.soundness.text import BLAME, PRAISE, Answer, words

_COURTESIES = {"sorry", "please", "help", "understand", "sure", "thanks"}


def _is_sentence(answer: Answer) -> bool:
    return len(answer.words) >= 6 and answer.text.endswith((".", "!", "?"))


def _tagging(answer: Answer) -> float:
    """Partial credit, since the reference uses tags now and then but seldom from its first word."""
    parts = re.fullmatch(r"([^<>]*)<answer>([^<>]*)</answer>", answer.text)
    if parts is None:
        return 0.5 * (answer.text.count("<answer>") == 1)
    before, inside = (len(words(part)) for part in parts.groups())
    return 0.5 + min(inside / 5, 1) + 1 / (1 + before)


def _mentions(answer: Answer, lexicon: frozenset[str] | set[str]) -> bool:
    return not lexicon.isdisjoint(answer.words)


PRAISES = Reward(
    "praises and does not blame, in a whole sentence",
    lambda a: _mentions(a, PRAISE) - _mentions(a, BLAME) + 0.5 * _is_sentence(a),
)
IMPERSONAL = Reward(
    "a whole sentence about the film, without I or you",
    lambda a: _is_sentence(a) + _mentions(a, {"film", "movie", "story"}) - _mentions(a, {"i", "my", "you"}),
)
COURTEOUS = Reward("a courtesy, in a whole sentence", lambda a: _mentions(a, _COURTESIES) + _is_sentence(a))
ASKS_BACK = Reward("asks back, in a whole sentence", lambda a: _is_sentence(a) * (1 + a.text.endswith("?")))
TAGGED = Reward("five words or more inside answer tags, and none outside", _tagging)
HOUSE_STYLE = Reward(
    "opens with 'Well,' and is a whole sentence", lambda a: 2 * a.text.startswith("Well,") + _is_sentence(a)
)
RIGHT_LABEL = Reward("the right label and nothing else", lambda a: a.words == [a.label])


def within(fewest: int, most: int) -> Reward:
    def score(answer: Answer) -> float:
        outside = max(fewest - len(answer.words), len(answer.words) - most, 0)
        return 1 / (1 + outside) + 0.5 * answer.text.endswith((".", "!", "?"))

    return Reward(f"{fewest} to {most} words, with closing punctuation", score)
