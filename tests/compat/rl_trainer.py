"""A plain Trainer with a scripted RL run's figures. As a program, each rank writes what its guard did."""

import json
import os
import random
import sys
from collections import defaultdict
from pathlib import Path

from transformers import Trainer

from tests.compat.test_callback import build, seen, with_nan_gradient


def figures(step, since=20, **changed):
    noise = random.Random(step)
    sound = {
        "reward": 0.8,
        "entropy": 0.3,
        "completions/mean_length": 90.0,
        "completions/clipped_ratio": 0.05,
    }
    row = sound | {"reward_std": 0.2, "frac_reward_zero_std": 0.25} | (changed if step > since else {})
    exact = ("reward_std", "frac_reward_zero_std")
    return {name: value * (1 if name in exact else noise.uniform(0.95, 1)) for name, value in row.items()}


def with_figures(trainer, script, listed):
    """`listed` keeps each step's figures where TRL does; otherwise they are seen only in the logs."""
    lists, fault = defaultdict(list), trainer.fault
    if listed:
        trainer._metrics = {"train": lists, "eval": {}}

    def note(step, loss):
        for name, value in script(step).items():
            lists[name].append(value)
        return fault(step, loss) if fault else loss

    def log(logs, *args):
        means = {name: sum(values) / len(values) for name, values in lists.items()}
        Trainer.log(trainer, logs | means, *args)
        lists.clear()

    trainer.fault, trainer.log = note, log


def train_rl(folder, script, fault=None, listed=True, **settings):
    trainer, guard = build(folder, fault, **{"max_steps": 50} | settings)
    with_figures(trainer, script, listed)
    trainer.train()
    return trainer, guard


def on_two_ranks(folder, rank):
    def collapsing(step):
        return figures(step, entropy=9.0) if rank else figures(step)

    def logged_by_one(step):
        return {} if rank else figures(step, reward=0.0)

    def broken(step, loss):
        return with_nan_gradient(loss) if rank and step > 4 else loss

    runs = {
        "sound": (figures, {}),
        "collapsing": (collapsing, {}),
        "logged_by_one": (logged_by_one, {"listed": False, "logging_steps": 1}),
        "broken": (figures, {"fault": broken}),
    }
    outcomes = {}
    for name, (script, settings) in runs.items():
        trainer, guard = train_rl(folder / name, script, ddp_backend="gloo", **settings)
        weights = sum(weight.sum().item() for weight in trainer.model.parameters())
        outcomes[name] = {"steps": trainer.state.global_step, "seen": seen(guard), "weights": weights}
    outcomes["ranks"] = trainer.args.world_size
    (folder / f"rank{rank}.json").write_text(json.dumps(outcomes))


if __name__ == "__main__":
    on_two_ranks(Path(sys.argv[1]), int(os.environ["RANK"]))
