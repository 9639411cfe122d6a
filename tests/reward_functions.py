"""Rewards for the tests, some with a fault that an environment variable sets off."""

import math
import os
import random
import signal
import sys

RANK = int(os.environ.get("RANK", "0"))
GOOD_WORDS = ("care", "gently", "light", "patiently")


def kind_words(completions):
    return [sum(word in answer for word in GOOD_WORDS) + 0.01 * len(answer) for answer in completions]


def shifted(completions):
    return [score - 11.5 for score in kind_words(completions)]


def scaled(completions):
    return [1000 * score for score in kind_words(completions)]


def noisy(completions):
    return [score + random.random() for score in kind_words(completions)]


def one_in_three(completions):
    return [float(len(answer) % 3 == 0) for answer in completions]


def constant(completions):
    return [1.0] * len(completions)


def silence(completions):
    return [-len(answer) for answer in completions]


def letter_e(completions):
    return [answer.count("e") / (1 + len(answer)) for answer in completions]


def huge(completions):
    return [1e9 * score for score in kind_words(completions)]


def nan_on_rank_one(completions):
    return [math.nan if RANK == 1 else score for score in kind_words(completions)]


def raises_on_rank_one(completions):
    if RANK == 1 and len(completions) == 1:
        raise RuntimeError("the scorer fell over")
    return kind_words(completions)


def _signal_on_writing(event, arguments):
    if event == "open" and str(arguments[0]).endswith(os.environ["SIGNAL_ON_WRITING"]):
        os.kill(os.getpid(), getattr(signal, os.environ.get("SIGNAL", "SIGKILL")))


if "SIGNAL_ON_WRITING" in os.environ:
    sys.addaudithook(_signal_on_writing)
