"""How a step's time and memory grow with the batch, the length and the number of steps.

python -m benchmarks.scaling sizes|groups|lengths|steps
"""

import argparse
import tempfile
from collections.abc import Iterable
from pathlib import Path
from statistics import fmean, median
from typing import Any, NamedTuple

from benchmarks import shapes
from benchmarks.measuring import quieten
from benchmarks.timing import Timings, in_fresh_process, now, time_our_steps
from rlhf.config import with_overrides
from rlhf.engine.start import plain_engine
from rlhf.loop.observer import Observer
from rlhf.loop.trainer import Trainer
from rlhf.tasks.train import assemble
from rlhf.toy.dialogues import prompts


class Size(NamedTuple):
    batch: int
    turns: int
    """Repeats of a demo prompt."""
    answer_tokens: int


SIZES = {
    "one token": Size(1, 1, 1),  # what the models and optimizers take before there is any work
    "base": Size(8, 2, 32),
    "10× batch": Size(80, 2, 32),
    "4× length": Size(8, 8, 128),
}


def write_models(shape: str, folder: Path) -> None:
    quieten()
    shapes.write_actor(shape, folder / "actor")
    shapes.write_classifier(shape, folder / "reward")


def settings(models: Path, size: Size, steps: int, folder: Path) -> dict[str, Any]:
    shapes.write_prompts([prompt * size.turns for prompt in prompts()], folder / "prompts.jsonl")
    return {
        "output_dir": str(folder / "run"),
        "actor": {"model": str(models / "actor")},
        "reward": {"model": str(models / "reward")},
        "data": {"path": str(folder / "prompts.jsonl")},
        "generation": {"max_answer_tokens": size.answer_tokens},
        "train": {"steps": steps, "batch_size": size.batch},
        "guards": {"probe_answers": 8},
        "eval": {"answers": 8},
    }


def measure(models: Path, size: Size, steps: int, *overrides: str) -> Timings:
    with tempfile.TemporaryDirectory() as scratch:
        return in_fresh_process(
            time_our_steps, settings(models, size, steps, Path(scratch)), list(overrides), False
        )


def time_one_step(trainer: Trainer) -> float:
    before, start = trainer.progress.step, now()
    trainer.run(interrupted=lambda: trainer.progress.step > before)
    return now() - start


def over_lengths(models: Path) -> None:
    """Short and long steps in turn, so that a drift in the machine's speed reaches both."""
    write_models("125m", models)
    trainers = []
    for name in ("base", "4× length"):
        folder = Path(tempfile.mkdtemp(dir=models))
        config = with_overrides(settings(models, SIZES[name], 4, folder), [])
        trainers.append(assemble(config, plain_engine(config)[0], Observer(), folder / "run", resume=False))
    for turn in range(4):
        short, long = map(time_one_step, trainers)
        if turn:
            print(f"{short:.1f} s and {long:.1f} s: {long / short:.2f}×", flush=True)


def over_sizes(models: Path, names: Iterable[str] = SIZES, *overrides: str) -> None:
    write_models("125m", models)
    for name in names:
        timings = measure(models, SIZES[name], 3, *overrides)
        seconds = fmean(step["step"] for step in timings.steps[1:])
        print(f"{name}: {seconds:.1f} s a step, peak {timings.peak_gb:.2f} GB", flush=True)


def over_groups(models: Path) -> None:
    over_sizes(models, ("base", "10× batch"), "algorithm=grpo")


def over_steps(models: Path) -> None:
    write_models("small", models)
    resident = measure(models, Size(4, 2, 8), steps=1000).resident_gb[1:]
    by_hundred = (median(resident[start : start + 100]) for start in range(0, len(resident), 100))
    print(f"Resident GB over {len(resident)} steps, by hundreds:", *(f"{gb:.3f}" for gb in by_hundred))


def main() -> None:
    parts = {"sizes": over_sizes, "groups": over_groups, "lengths": over_lengths, "steps": over_steps}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("over", choices=parts)
    with tempfile.TemporaryDirectory() as scratch:
        parts[parser.parse_args().over](Path(scratch))


if __name__ == "__main__":
    main()
