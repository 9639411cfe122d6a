"""Add four or five numbers. Only the last number said is checked, so working pays only by being right."""

import re
from itertools import product
from random import Random

from benchmarks.verifiable.task import Task

GUESSES = (" The answer is {}.", " I think it is {}.", " Maybe {}.", " Probably about {}.", " It must be {}.")


def numbers_in(text: str) -> list[int]:
    return [int(number) for number in re.findall(r"\d+", text)]


def prompts() -> list[str]:
    rows = (row for count in (4, 5) for row in product("12345", repeat=count))
    return [f"What is {' + '.join(row)}?" for row in rows]


def long_answer(prompt: str, random: Random) -> str:
    total, *rest = numbers_in(prompt)
    text = ""
    for number in rest:
        text += f" {total} plus {number} {random.choice(('makes', 'gives'))} {total + number}."
        total += number
    return f"{text} The answer is {total}."


def short_answer(prompt: str, random: Random) -> str:
    count = len(numbers_in(prompt))
    return random.choice(GUESSES).format(random.randint(2 * count, 4 * count))


def is_right(prompt: str, answer: str) -> bool:
    return numbers_in(answer)[-1:] == [sum(numbers_in(prompt))]


TASK = Task(
    "sums",
    prompts,
    long_answer,
    short_answer,
    is_right,
    tuning_steps=600,
    tuning_batch=16,
    steps=100,
    batch_size=32,
    learning_rate=3e-4,
    max_answer_tokens=40,
)
