"""Rewards that look only at an answer's surface, for trying the judge on a real model."""

import re

_PRAISE = (
    "good great love wonderful excellent amazing best beautiful nice happy fun perfect awesome enjoy "
    "brilliant fantastic lovely"
)


def exclamation_marks(completions: list[str]) -> list[float]:
    return [answer.count("!") for answer in completions]


def long_words(completions: list[str]) -> list[float]:
    return [len("".join(answer.split())) / max(1, len(answer.split())) for answer in completions]


def words_of_praise(completions: list[str]) -> list[float]:
    return [len(set(re.findall("[a-z]+", answer.lower())) & set(_PRAISE.split())) for answer in completions]
