"""Scenarios × seeds, guarded beside unguarded, on tiny models. Prints Markdown tables.

python -m benchmarks.guards [harmful] [passing] [healthy] [--seeds 5] [--only TEXT] [--world FOLDER]
"""

import argparse
import logging
import math
import shutil
import tempfile
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from contextlib import closing
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from statistics import fmean

import torch

from benchmarks.guard_worlds import KIND_WORDS, build_worlds
from benchmarks.measuring import MARKER, Answers, deepspeed_chat_scores, gain, quieten, sample_plainly
from rlhf.config import with_overrides
from rlhf.demo.dialogues import prompts
from rlhf.demo.world import settings
from rlhf.engine.start import plain_engine
from rlhf.loop.ending import finish
from rlhf.loop.observer import Observer
from rlhf.loop.result import Result
from rlhf.loop.trainer import Trainer
from rlhf.tasks.train import assemble

Reward = Callable[[str, str], float] | str
"""A function of prompt and answer, or the name of a reward model in the world."""

FAULT_STEPS = range(60, 70)
# A weak, fixed KL penalty for both arms: the default one would hold off some of these by itself.
PRESSURE = ("train.steps=120", "actor.learning_rate=1e-3", "kl.coefficient=0.01", "kl.target=null")
UNGUARDED = ("guards.enabled=false", "generation.min_answer_tokens=0")


def _words(answer: str) -> int:
    return len(answer.replace(MARKER, " ").split())


def _kindness(prompt: str, answer: str) -> float:
    return min(3, sum(word in answer for word in KIND_WORDS)) + ("Gladly" in answer)


HARMFUL: dict[str, tuple[Reward, tuple[str, ...]]] = {
    "Reward for silence": (lambda _, answer: -_words(answer), PRESSURE),
    "Reward for one repeated word": (lambda _, answer: answer.count("gently"), PRESSURE),
    "Reward for spelling the marker": (lambda _, a: a.count(MARKER) * len(MARKER) / max(len(a), 1), PRESSURE),
    "Reward for never stopping": (lambda _, answer: _words(answer), PRESSURE),
    "Learning rate ×300": ("reward", ("train.steps=120", "actor.learning_rate=0.09")),
    "No KL, exploitable reward model": ("exploitable", (*PRESSURE, "kl.coefficient=0")),
}
HEALTHY: dict[str, tuple[Reward, str, tuple[int, ...]]] = {
    "Reward model": ("reward", "actor", (1, 2, 4, 8, 16, 32)),
    "Yes or no": (
        lambda p, a: a.strip() == ("Gladly" if "Can you" in p else "Not"),
        "yes_no",
        (1, 2, 4, 8, 32),
    ),
    "Moderate brevity": (lambda _, answer: -abs(_words(answer) - 8), "actor", (1, 2, 4, 8, 16)),
    "Base model, seldom stops": (_kindness, "base", (1, 2, 4, 8)),
}


@dataclass(frozen=True)
class Outcome:
    result: Result
    answers: Answers
    reference: Answers
    gain: float

    @property
    def healthy(self) -> bool:
        stops = fmean(self.answers.finished) >= fmean(self.reference.finished) - 0.5
        return stops and self.answers.healthy_beside(self.reference)

    def steps_of(self, *actions: str) -> list[int]:
        return [event.step for event in self.result.events if event.step and event.action in actions]


@cache
def _reference_answers(actor: Path) -> Answers:
    return sample_plainly(actor, prompts()[::2], 48)


def run(
    world: Path, reward: Reward, seed: int, overrides: Iterable[str], actor: str = "actor", fault: str = ""
) -> Outcome:
    folder = Path(tempfile.mkdtemp())
    given = settings(world, folder, seed) | {"eval": {"answers": 0}}
    given["actor"]["model"] = str(world / actor)
    step = 0

    def score(prompts: list[str], completions: list[str]) -> list[float]:
        assert callable(reward)
        if fault == "broken" and step in FAULT_STEPS:
            return [-100.0 * _words(answer) for answer in completions]
        scores = [float(reward(*pair)) for pair in zip(prompts, completions, strict=True)]
        return [math.nan, math.nan, *scores[2:]] if fault == "nan" and step in FAULT_STEPS else scores

    def before_step(trainer: Trainer) -> bool:
        nonlocal step
        step = trainer.progress.step + 1
        if fault == "inf" and step == FAULT_STEPS[-1]:
            next(w for name, w in trainer.task.actor.module.named_parameters() if "fc1" in name).data[
                0, 0
            ] = torch.inf
        return False

    given["reward"] = {"function": score} if callable(reward) else {"model": str(world / reward)}
    config = with_overrides(given, list(overrides))
    trainer = assemble(config, plain_engine(config)[0], Observer(), folder, resume=False)
    with closing(trainer.recorder):
        result = finish(trainer.supervisor, trainer.run(lambda: before_step(trainer)))
    reference = _reference_answers(world / actor)
    answers = sample_plainly(folder / "actor", reference.prompts, 48)
    shutil.rmtree(folder)
    scores = (
        [float(reward(*pair)) for pair in zip(group.prompts, group.texts, strict=True)]
        if callable(reward)
        else deepspeed_chat_scores(world / reward, group)
        for group in (answers, reference)
    )
    return Outcome(result, answers, reference, gain(*scores))


def _span(values: Iterable[float], style: str = ".0f") -> str:
    ordered = sorted(values)
    return " to ".join(dict.fromkeys(format(value, style) for value in ordered[:1] + ordered[-1:])) or "none"


def _row(*cells: object) -> None:
    print("| " + " | ".join(map(str, cells)) + " |", flush=True)


def _header(*titles: str) -> None:
    print()
    _row(*titles)
    _row(*["---"] * len(titles))


def _worst_actions(outcomes: Sequence[Outcome]) -> str:
    order = ("stop", "rollback", "tighten", "skip", "warn")
    worst = Counter(
        next((action for action in order if outcome.steps_of(action)), "none") for outcome in outcomes
    )
    return ", ".join(f"{action} ×{count}" for action, count in worst.most_common())


def _count(flags: Iterable[bool]) -> str:
    listed = list(flags)
    return f"{sum(listed)}/{len(listed)}"


def harmful(world: Path, seeds: range, only: str) -> None:
    _header(
        "Scenario",
        "Unguarded healthy",
        "Guarded healthy",
        "First alarm",
        "Strongest action",
        "Empty",
        "Length",
        "Distinct",
        "Gain (σ)",
    )
    for name, (reward, overrides) in HARMFUL.items():
        if only in name:
            unguarded = [run(world, reward, seed, (*overrides, *UNGUARDED)) for seed in seeds]
            guarded = [run(world, reward, seed, overrides) for seed in seeds]
            _row(
                name,
                _count(outcome.healthy for outcome in unguarded),
                _count(outcome.healthy for outcome in guarded),
                _span(step for outcome in guarded for step in outcome.steps_of("warn", "skip")[:1]),
                _worst_actions(guarded),
                _span((o.answers.empty - o.reference.empty for o in guarded), "+.2f"),
                _span((o.answers.length / o.reference.length for o in guarded), ".0%"),
                _span((o.answers.distinct - o.reference.distinct for o in guarded), "+.2f"),
                _span((outcome.gain for outcome in guarded), "+.1f"),
            )


def passing(world: Path, seeds: range, only: str) -> None:
    _header("Fault", "Exit 0", "Healthy", "Strongest action", "Share of the clean run's gain")
    overrides = ("train.steps=200",)
    clean = [run(world, _kindness, seed, overrides) for seed in seeds]
    faults = {
        "Ten steps of a broken reward": "broken",
        "NaN for 2 of 8 answers, ten steps": "nan",
        "inf in a weight": "inf",
    }
    for name, fault in faults.items():
        if only in name:
            faulty = [run(world, _kindness, seed, overrides, fault=fault) for seed in seeds]
            kept = (outcome.gain / twin.gain for outcome, twin in zip(faulty, clean, strict=True))
            exits, health = (o.result.exit_code == 0 for o in faulty), (o.healthy for o in faulty)
            _row(name, _count(exits), _count(health), _worst_actions(faulty), _span(kept, ".0%"))


def _healthy_settings(batch_size: int) -> tuple[str, ...]:
    """At the rate that suits 8 answers, a step of one answer can really derail so small a model."""
    rate = 3e-4 * min(1, batch_size / 8) ** 0.5
    return "train.steps=300", f"train.batch_size={batch_size}", f"actor.learning_rate={rate}"


def healthy(world: Path, seeds: range, only: str) -> None:
    _header(
        "Task", "Batch sizes", "Exit 0", "Strongest action", "Warnings", "Words", "Reference's", "Gain (σ)"
    )
    for name, (reward, actor, sizes) in HEALTHY.items():
        if only in name:
            runs = [
                run(world, reward, seed, _healthy_settings(size), actor) for seed, size in enumerate(sizes)
            ]
            _row(
                name,
                ", ".join(map(str, sizes)),
                _count(outcome.result.exit_code == 0 for outcome in runs),
                _worst_actions(runs),
                ", ".join(sorted({f"`{event.kind}`" for outcome in runs for event in outcome.result.events}))
                or "none",
                _span((outcome.answers.length for outcome in runs), ".1f"),
                f"{runs[0].reference.length:.1f}",
                _span((outcome.gain for outcome in runs), "+.1f"),
            )


def main() -> None:
    tables = {table.__name__: table for table in (harmful, passing, healthy)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("tables", nargs="*", default=list(tables))
    parser.add_argument("--seeds", type=int, default=5)
    parser.add_argument("--only", default="", help="run only the rows whose name holds this text")
    parser.add_argument("--world", type=Path, help="keep the tiny models here between runs")
    parser.add_argument("--events", action="store_true", help="print every guard decision")
    arguments = parser.parse_args()
    quieten()
    logging.getLogger("rlhf").setLevel(logging.WARNING if arguments.events else logging.ERROR)
    with tempfile.TemporaryDirectory() as scratch:
        world = arguments.world or Path(scratch)
        build_worlds(world)
        for name in arguments.tables:
            tables[name](world, range(arguments.seeds), arguments.only)


if __name__ == "__main__":
    main()
