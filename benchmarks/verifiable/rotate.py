"""Write code that gives each variable the value of the next. The reward interprets the assignments."""

import re
from itertools import permutations
from random import Random

from benchmarks.verifiable.task import Task

NAMES = "abcdxyz"


def names_in(prompt: str) -> list[str]:
    return re.findall(rf"\b[{NAMES}]\b", prompt)


def block(lines: list[str]) -> str:
    return "".join(f"\n    {line}" for line in lines)


def prompts() -> list[str]:
    return [f"Rotate {', '.join(row)}:" for count in (5, 6) for row in permutations(NAMES, count)]


def long_answer(prompt: str, random: Random) -> str:
    names, spare = names_in(prompt), random.choice(("tmp", "first"))
    return block([f"{to} = {source}" for to, source in zip([spare, *names], [*names, spare], strict=True)])


def short_answer(prompt: str, random: Random) -> str:
    one, other = random.sample(names_in(prompt), 2)
    guesses = ([f"{one} = {other}"], [f"{one}, {other} = {other}, {one}"], [f"{one} = {other}", "pass"])
    return block(random.choice(guesses))


def interpret(code: str, values: dict[str, int]) -> dict[str, int] | None:
    """The variables after `code`, or None if it is more than assignments of known names."""
    values = dict(values)
    for line in code.splitlines():
        if line.strip() in ("", "pass"):
            continue
        left, _, right = line.partition("=")
        targets, sources = ([name.strip() for name in side.split(",")] for side in (left, right))
        known = all(name.isidentifier() for name in targets) and all(name in values for name in sources)
        if not known or len(targets) != len(sources):
            return None
        values.update(zip(targets, [values[name] for name in sources], strict=True))
    return values


def is_right(prompt: str, answer: str) -> bool:
    names = names_in(prompt)
    after = interpret(answer, {name: place for place, name in enumerate(names)})
    return after is not None and [after[name] for name in names] == [*range(1, len(names)), 0]


TASK = Task(
    "rotate",
    prompts,
    long_answer,
    short_answer,
    is_right,
    tuning_steps=500,
    tuning_batch=16,
    steps=100,
    batch_size=32,
    learning_rate=3e-4,
    max_answer_tokens=40,
)
