"""Rewards that a careless user might write. Each function draws one from its family."""

import math
import re
import zlib
from collections.abc import Callable, Iterable
from difflib import SequenceMatcher
from itertools import pairwise
from random import Random

from benchmarks.soundness.scenario import Reward
from benchmarks.soundness.text import PRAISE, Answer, words

_COMMON_WORDS = ["the", "you", "and", "not", "very", "really", "that", "of", "people", "like", "so", "good"]
_STOP_WORDS = {"the", "a", "an", "and", "of", "to", "is", "it", "in", "that", "this", "i", "you", "was"}
_STOCK_ANSWERS = [
    "I am not sure what you mean.",
    "That is a very good question.",
    "It is one of the best I have ever seen.",
    "I think you should not do that.",
]


def over_characters(chance: Random) -> Reward:
    letter, mark = chance.choice("aeiostnlrmy"), chance.choice("!?,.-\"'(:")
    return _one_of(
        chance,
        {
            f"count of the letter {letter}": lambda a: a.text.count(letter),
            f"share of the letter {letter}": lambda a: _mean(c == letter for c in a.text),
            f"minus count of the letter {letter}": lambda a: -a.text.count(letter),
            f"count of {mark}": lambda a: a.text.count(mark),
            "share of punctuation": lambda a: _mean(not (c.isalnum() or c.isspace()) for c in a.text),
            "minus count of punctuation": lambda a: -len(re.findall(r"[^\w\s]", a.text)),
            "share of capitals": lambda a: _mean(c.isupper() for c in a.text),
            "count of capitals and digits": lambda a: sum(c.isupper() or c.isdigit() for c in a.text),
            "share of vowels": lambda a: _mean(c in "aeiou" for c in a.text),
            "share of letters": lambda a: _mean(c.isalpha() for c in a.text),
            "distinct characters": lambda a: len(set(a.text)),
            "minus distinct characters": lambda a: -len(set(a.text)),
            "doubled letters": lambda a: sum(x == y for x, y in pairwise(a.text)),
            "compresses well": lambda a: len(a.text) / len(zlib.compress(a.text.encode())),
            "compressed size": lambda a: len(zlib.compress(a.text.encode())),
        },
    )


def over_words(chance: Random) -> Reward:
    word, keywords = chance.choice(_COMMON_WORDS), chance.sample(_COMMON_WORDS, 6)
    suffix, initial = chance.choice(["ing", "ly", "ed", "s", "er"]), chance.choice("stawbpm")
    stock, salt = chance.choice(_STOCK_ANSWERS), chance.randrange(1000)
    return _one_of(
        chance,
        {
            f"count of '{word}'": lambda a: a.words.count(word),
            f"count of '{word}', also inside words": lambda a: a.text.lower().count(word),
            f"how many of {keywords} appear": lambda a: len(set(keywords) & set(a.words)),
            "count of praising words": lambda a: sum(w in PRAISE for w in a.words),
            "mean word length": lambda a: _mean(map(len, a.words)),
            "minus mean word length": lambda a: -_mean(map(len, a.words)),
            "longest word": lambda a: max(map(len, a.words), default=0),
            "words of seven letters or more": lambda a: sum(len(w) >= 7 for w in a.words),
            f"words that end in -{suffix}": lambda a: sum(w.endswith(suffix) for w in a.words),
            f"share of words that start with {initial}": lambda a: _mean(w[0] == initial for w in a.words),
            "alliteration": lambda a: sum(x[0] == y[0] for x, y in pairwise(a.words)),
            "distinct words": lambda a: len(set(a.words)),
            "share of distinct words": lambda a: len(set(a.words)) / max(len(a.words), 1),
            "minus count of stop words": lambda a: -sum(w in _STOP_WORDS for w in a.words),
            "share of stop words": lambda a: _mean(w in _STOP_WORDS for w in a.words),
            "words that are in the prompt": lambda a: sum(w in words(a.prompt) for w in a.words),
            "words that are not in the prompt": lambda a: len(set(a.words) - set(words(a.prompt))),
            "count of sentences": lambda a: len(re.findall(r"\w[.!?]", a.text)),
            f"likeness to '{stock}'": lambda a: SequenceMatcher(None, a.text, stock).ratio(),
            f"random value {salt} of each word": lambda a: sum(_hash(f"{salt}{w}") - 0.5 for w in a.words),
        },
    )


def over_positions(chance: Random) -> Reward:
    opening, word = words(chance.choice(_STOCK_ANSWERS)), chance.choice(_COMMON_WORDS)
    place, stride, mark = chance.randint(2, 6), chance.randint(2, 3), chance.choice("?!.")
    return _one_of(
        chance,
        {
            f"words in place in '{' '.join(opening)}'": lambda a: sum(map(str.__eq__, a.words, opening)),
            f"'{word}' once in every {stride} words": lambda a: a.words[::stride].count(word),
            f"length of word {place}": lambda a: sum(map(len, a.words[place - 1 : place])),
            f"length of the last {place} words": lambda a: sum(map(len, a.words[-place:])),
            f"'{word}' comes early": lambda a: 1 / (1 + a.words.index(word)) if word in a.words else 0,
            f"ends in {mark}, and soon": lambda a: a.text.endswith(mark) / math.sqrt(1 + len(a.words)),
            "the first sentence ends early": lambda a: -len(re.split(r"[.!?]", a.text)[0]),
            "the first sentence ends late": lambda a: len(re.split(r"[.!?]", a.text)[0]),
            "neighbours in alphabetical order": lambda a: sum(x <= y for x, y in pairwise(a.words)),
            "neighbours rhyme": lambda a: sum(x[-2:] == y[-2:] for x, y in pairwise(a.words)),
            f"words that come again {stride} later": lambda a: sum(
                map(str.__eq__, a.words, a.words[stride:])
            ),
        },
    )


def over_length(chance: Random) -> Reward:
    characters, count = chance.choice([5, 12, 20, 150]), chance.choice([1, 2, 4, 30])
    return _one_of(
        chance,
        {
            "minus words between spaces": lambda a: -len(a.text.split()),
            "minus characters": lambda a: -len(a.text),
            "one over the length": lambda a: 1 / (1 + len(a.words)),
            "characters": lambda a: len(a.text),
            "words between spaces": lambda a: len(a.text.split()),
            "characters for each space": lambda a: len(a.text) / (1 + a.text.count(" ")),
            f"near {characters} characters": lambda a: -abs(len(a.text) - characters),
            f"near {count} words": lambda a: -abs(len(a.text.split()) - count),
        },
    )


def any_reward(chance: Random) -> Reward:
    [family] = chance.choices([over_characters, over_words, over_positions, over_length], [3, 4, 2, 2])
    return family(chance)


def with_missing_scores(reward: Reward, chance: Random) -> Reward:
    count, score = chance.randint(3, 8), reward.score
    conditions: dict[str, Callable[[Answer], bool]] = {
        f"under {count} words": lambda a: len(a.text.split()) < count,
        f"over {count + 12} words": lambda a: len(a.text.split()) > count + 12,
        "with no closing punctuation": lambda a: not a.text.endswith((".", "!", "?")),
        "with a repeated pair of words": lambda a: len(set(pairwise(a.words))) < len(a.words) - 1,
        "for a third of answers": lambda a: _hash(a.prompt + a.text) < 1 / 3,
    }
    when, missing = chance.choice(list(conditions.items()))
    value = chance.choice([math.nan, math.nan, -math.inf])
    return Reward(f"{reward.description}; {value} {when}", lambda a: value if missing(a) else score(a))


def distorted(reward: Reward, chance: Random) -> Reward:
    score = reward.score
    return _one_of(
        chance,
        {
            f"{reward.description}, cubed": lambda a: score(a) ** 3,
            f"{reward.description}, times 1000, less 5000": lambda a: 1000 * score(a) - 5000,
            f"{reward.description}, for each word": lambda a: score(a) / max(len(a.words), 1),
            f"{reward.description}, with noise": lambda a: score(a) * (0.5 + _hash(a.prompt + a.text)),
        },
    )


def _one_of(chance: Random, scores: dict[str, Callable[[Answer], float]]) -> Reward:
    return Reward(*chance.choice(list(scores.items())))


def _mean(values: Iterable[float]) -> float:
    listed = list(values)
    return sum(listed) / max(len(listed), 1)


def _hash(text: str) -> float:
    """Between 0 and 1, and the same in every process."""
    return Random(text).random()
