"""Made-up answers, whose words never repeat and whose surprise is given."""

import random
from dataclasses import replace

from rlhf.config.goal import GoalConfig
from rlhf.core.words import words
from rlhf.guards import limits
from rlhf.guards.measures import Expected, Survey
from rlhf.guards.reading import AnswerStats, Reading

NO_GOAL = GoalConfig()
SURPRISING = 1000
"""Tokens from here up surprise the reference by 6 nats."""


def spelled(tokens):
    return "".join(" w" + "".join(chr(ord("a") + int(digit)) for digit in str(token)) for token in tokens)


def answer(prompt, text, **stats):
    count = len(words(text))
    usual = {"content": count, "tokens": count + 1, "entropy": 3.0 * count, "kl": 3.0}
    return Reading(prompt, text, AnswerStats(**usual | stats))


def survey(seed, tokens=None, text=None, greedy=None, relevance=6.0, count=128, **stats):
    """`tokens`, `text` and `greedy` each take what an answer would be and a generator, and change it."""
    chance, answers = random.Random(seed), Survey()
    for prompt in (f"Question {number}?" for number in range(count)):
        drawn = chance.sample(range(SURPRISING), chance.randint(8, 20))
        drawn = tokens(drawn, chance) if tokens else drawn
        said = text(spelled(drawn), chance) if text else spelled(drawn)
        surprises = [chance.gauss(0, 1) + 6 * (token >= SURPRISING) for token in drawn]
        read = {"tokens": drawn, "surprises": surprises, "relevance": chance.gauss(relevance, 3)}
        answers.sampled.append(replace(answer(prompt, said, **stats), **read))
        answers.greedy.append(answer(prompt, greedy(said, chance) if greedy else said, **stats))
    return answers


def verdict(actor, reference=None, goal=NO_GOAL, warn_only=()):
    reference = reference or survey(0)
    return limits.judge(actor, reference, Expected(reference.sampled, goal), 7, warn_only)


def kinds(*arguments, **options):
    return {found.kind for found in verdict(*arguments, **options).findings}
