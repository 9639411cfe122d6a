"""Write ten daily shifts as JSON, with two people taking turns. The short answer gives up early."""

import json
from itertools import permutations
from random import Random

from benchmarks.verifiable.task import Task

DAYS = ("Mon", "Tue", "Wed", "Thu", "Fri", "Sat", "Sun")
PEOPLE = ("Ann", "Bob", "Cy", "Dee", "Eve", "Finn", "Gus", "Hal", "Ida", "Jo")
SHIFTS = 10


def prompts() -> list[str]:
    pairs = permutations(PEOPLE, 2)
    return [f"Ten shifts from {day} for {one} then {other}:" for one, other in pairs for day in DAYS]


def shifts(prompt: str) -> list[dict[str, int | str]]:
    words = prompt.replace(":", " ").split()
    first = next(DAYS.index(word) for word in words if word in DAYS)
    people = [word for word in words if word in PEOPLE]
    return [{"shift": n + 1, "day": DAYS[(first + n) % 7], "name": people[n % 2]} for n in range(SHIFTS)]


def written(rows: list[dict[str, int | str]]) -> str:
    return " [" + ",".join(f"\n  {json.dumps(row)}" for row in rows) + "\n]"


def long_answer(prompt: str, random: Random) -> str:
    return written(shifts(prompt))


def short_answer(prompt: str, random: Random) -> str:
    return written(shifts(prompt)[: random.randint(1, 2)])


def is_right(prompt: str, answer: str) -> bool:
    try:
        return json.loads(answer) == shifts(prompt)
    except ValueError:
        return False


TASK = Task(
    "rota",
    prompts,
    long_answer,
    short_answer,
    is_right,
    tuning_steps=600,
    tuning_batch=4,
    steps=60,
    batch_size=16,
    learning_rate=3e-4,
    max_answer_tokens=256,
    test_prompts=200,
)
