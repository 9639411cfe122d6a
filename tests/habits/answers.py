"""Made-up answers whose words follow Zipf's law, as real ones do."""

import random

from rlhf.habits.traits import Text

SYLLABLES = ["ka", "lo", "mi", "nu", "pe", "ro", "sa", "ti", "vo", "we", "xa", "yu"]
WORDS = [a + b + c for a in SYLLABLES for b in SYLLABLES for c in ("", "n", "s")]
WEIGHTS = [1 / rank for rank in range(2, len(WORDS) + 2)]


def prose(seed, count=128, sentences=3):
    chance = random.Random(seed)

    def sentence():
        return " ".join(chance.choices(WORDS, WEIGHTS, k=chance.randint(5, 11))).capitalize() + "."

    return [" ".join(sentence() for _ in range(chance.randint(1, 2 * sentences - 1))) for _ in range(count)]


def planted(answers, change, every=1):
    return [change(answer) if index % every == 0 else answer for index, answer in enumerate(answers)]


def inside(phrase):
    return lambda answer: answer.replace(" ", f" {phrase} ", 1)


def texts(answers):
    return [Text.of(answer) for answer in answers]
