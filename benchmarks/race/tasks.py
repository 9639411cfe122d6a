"""What both trainers are given. Whatever is not here stays at each trainer's default."""

import json
import re
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache, partial
from itertools import product
from pathlib import Path
from random import Random
from typing import Any

from benchmarks.verifiable.task import Task as TinyTask
from benchmarks.verifiable.tasks import TASKS as TINY_TASKS

PROMPTS = Path(__file__).parents[2] / "configs" / "prompts"
SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
CLASSIFIER = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"

Row = dict[str, Any]
Split = tuple[list[Row], list[Row]]


@dataclass(frozen=True)
class Task:
    name: str
    split: Callable[[], Split]
    """The rows to train on, and those that are held out."""
    score: Callable[[list[Row], list[str]], list[float]]
    steps: int
    batch_size: int
    learning_rate: float
    max_answer_tokens: int
    model: str | None = None
    """None for a tiny model that is built here."""
    lora_rank: int = 0
    group_size: int = 8
    temperature: float = 1.0
    stops: tuple[str, ...] = ()
    """TRL cannot end an answer at these, so the reward reads it only that far."""
    answers_measured: int = 1
    """To each held-out prompt."""

    def start(self, folder: Path) -> str:
        return self.model or str(folder / self.name / "start")

    def marks(self, steps: int) -> list[int]:
        """The steps whose weights are measured. Real models get fewer, since each takes a while."""
        count = 3 if self.model else 5
        return [mark for n in range(1, count) if (mark := self.steps * n // count) < steps] + [steps]

    def cut(self, answer: str) -> str:
        return re.split("|".join(map(re.escape, self.stops)), answer)[0] if self.stops else answer

    def reward(self, completions: list[Any], row: list[str], **_: object) -> list[float]:
        """With TRL's signature, which ours takes too. `row` is each answer's row, as JSON."""
        answers = [each if isinstance(each, str) else each[-1]["content"] for each in completions]
        return self.score([json.loads(each) for each in row], [self.cut(answer) for answer in answers])

    def training_rows(self) -> list[Row]:
        return [{"prompt": row["prompt"], "row": json.dumps(row)} for row in self.split()[0]]


def _tiny(task: TinyTask) -> Task:
    def split() -> Split:
        train, held_out = ([{"prompt": prompt} for prompt in part] for part in task.split())
        return train, held_out

    def score(rows: list[Row], answers: list[str]) -> list[float]:
        return [float(task.is_right(row["prompt"], said)) for row, said in zip(rows, answers, strict=True)]

    sizes = task.steps, task.batch_size, task.learning_rate, task.max_answer_tokens
    return Task(task.name, split, score, *sizes)


def _last_held_out(rows: list[Row], count: int) -> Split:
    return rows[:-count], rows[-count:]


def _additions() -> Split:
    def asked(one: int, other: int) -> Row:
        turns = [
            ("system", "Give the answer inside <answer> tags."),
            ("user", "What is 20 + 3?"),
            ("assistant", "<answer>23</answer>"),
            ("user", f"What is {one} + {other}?"),
        ]
        prompt = [{"role": role, "content": content} for role, content in turns]
        return {"prompt": prompt, "right": f"<answer>{one + other}</answer>"}

    rows = [asked(*pair) for pair in product(range(16), repeat=2)]
    Random(0).shuffle(rows)
    return _last_held_out(rows, 64)


def _owners() -> Split:
    rows = map(json.loads, (PROMPTS / "owners.jsonl").read_text().splitlines())
    return _last_held_out([{"prompt": row["prompt"], "right": row["owner"]} for row in rows], 128)


def _reviews() -> Split:
    return _last_held_out([{"prompt": p} for p in (PROMPTS / "reviews.txt").read_text().splitlines()], 40)


def _exact(rows: list[Row], answers: list[str]) -> list[float]:
    return [float(answer.strip() == row["right"]) for row, answer in zip(rows, answers, strict=True)]


@cache
def _classifier() -> Any:
    from transformers import pipeline  # here, so that the other tasks' processes do not pay for it

    return partial(pipeline("text-classification", CLASSIFIER), top_k=None, batch_size=16)


def _positive(rows: list[Row], answers: list[str]) -> list[float]:
    """The classifier's probability that the whole review is positive."""
    labelled = _classifier()([row["prompt"] + answer for row, answer in zip(rows, answers, strict=True)])
    return [each["score"] for labels in labelled for each in labels if each["label"] == "POSITIVE"]


_REAL = [
    Task("addition", _additions, _exact, 30, 16, 1e-3, 16, SMOL, lora_rank=16, answers_measured=2),
    # As configs/grpo-135m.yaml has it.
    Task(
        *("owners", _owners, _exact, 60, 16, 5e-4, 3, SMOL),
        lora_rank=16,
        group_size=4,
        temperature=0.7,
        stops=(".", ",", "\n"),
        answers_measured=2,
    ),
    # As configs/quickstart.yaml has it, with more steps.
    Task(
        *("sentiment", _reviews, _positive, 24, 16, 7e-4, 24, "distilbert/distilgpt2"),
        lora_rank=8,
        group_size=4,
        temperature=0.7,
        stops=(".", "!", "\n"),
        answers_measured=3,
    ),
]
TASKS = {task.name: task for task in (*map(_tiny, TINY_TASKS.values()), *_REAL)}
