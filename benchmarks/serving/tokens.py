"""Each sampler answers one batch three times. The time for vLLM includes our reading of its answers."""

import time
from contextlib import closing
from pathlib import Path
from statistics import median

import rlhf
from benchmarks.serving.learning import settings
from rlhf.config import with_overrides
from rlhf.core.streams import Stream
from rlhf.engine.start import start_engine
from rlhf.loop.observer import Observer
from rlhf.tasks.train import assemble, claimed

_WORKLOAD = [
    "actor.lora_rank=0",
    "generation.max_answer_tokens=64",
    "generation.stop_strings=[]",
    "guards.probe_answers=4",
]


def measure(folder: Path, overrides: list[str]) -> None:
    for name, own in {"builtin": ["generation.url=null"], "vllm": []}.items():
        given = with_overrides(
            settings(folder / name), [*_WORKLOAD, *overrides, f"generation.engine={name}", *own]
        )
        print(f"{name}: {_tokens_a_second(given):.0f} answer tokens a second", flush=True)


def _tokens_a_second(given: rlhf.Config) -> float:
    engine, rates = start_engine(given)[0], []
    with claimed(given, False, engine.ranks) as (config, folder):
        task = assemble(config, engine, Observer(), folder, resume=False).task
        with closing(task):
            size, prompts = config.train.batch_size, task.baseline.rollout.prompts
            batch = [prompts[row // config.group.size % len(prompts)] for row in range(size)]
            for repeat in range(3):
                began = time.perf_counter()
                rollout = task.parts.sampler.roll_out(
                    task.actor, batch, Stream.TRAINING, repeat * size, None, False
                )
                rates.append(sum(stats.tokens for stats in rollout.stats) / (time.perf_counter() - began))
    return median(rates)
