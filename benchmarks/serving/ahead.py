"""The update is real, on a tiny model. The stand-in and the reward are made to take as long, by waiting."""

import time
from contextlib import closing
from itertools import pairwise
from pathlib import Path
from statistics import fmean, median

from benchmarks.gpu.bench import Bench
from benchmarks.serving.running import stand_in
from benchmarks.timing import assembled
from rlhf.config import with_overrides

_WORKLOAD = [
    "algorithm=grpo",
    "group.size=8",
    "train.batch_size=16",
    "train.dtype=fp32",
    "guards.enabled=false",
]
_WORKLOAD += ["ppo.epochs=16", "kl.early_stop=null", "actor.learning_rate=1e-5", "vllm.for_judge=false"]
_WARM_UP, _TIMED = 2, 8


def measure(folder: Path, overrides: list[str]) -> None:
    bench = Bench(folder, tiny=True, overrides=overrides)
    with stand_in(bench.model("opt-350m"), folder) as (address, client):
        update = _seconds(bench, "update", address, 0.0, steps_ahead=0)[1]
        client.post("/stand_in", seconds=update)
        in_turn, ahead = (_seconds(bench, f"ahead-{n}", address, update, steps_ahead=n)[0] for n in (0, 1))
    print(f"An update takes {update:.2f} s, and so do the sampler and the reward.")
    print(f"A step takes {in_turn:.2f} s in turn and {ahead:.2f} s one step ahead: {in_turn / ahead:.2f}×")


def _seconds(bench: Bench, name: str, address: str, wait: float, steps_ahead: int) -> tuple[float, float]:
    """Of a step, and of its update."""

    def reward(completions: list[str]) -> list[float]:
        time.sleep(wait)
        return [answer.count("a") for answer in completions]

    own = [
        f"generation.url={address}",
        f"train.steps_ahead={steps_ahead}",
        f"train.steps={_WARM_UP + _TIMED + 1}",
    ]
    settings = bench.settings(name, "opt-350m") | {"reward": {"function": reward}}
    trainer = assembled(with_overrides(settings, [*_WORKLOAD, *own, *bench.overrides]))
    update, starts, updates = trainer.task.updater.update, [], []

    def timed_update(*arguments: object) -> object:
        starts.append(time.perf_counter())
        done = update(*arguments)
        updates.append(time.perf_counter() - starts[-1])
        return done

    trainer.task.updater.update = timed_update
    with closing(trainer.task), closing(trainer.recorder):
        trainer.run(lambda: False)
    return fmean(later - earlier for earlier, later in pairwise(starts[_WARM_UP:])), median(updates)
