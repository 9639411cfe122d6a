"""A ZeRO-3 rollout at OPT-125m's shape, with the weights gathered for each token, and gathered once.

deepspeed --num_gpus 2 --module benchmarks.zero3_rollout
"""

import tempfile
from contextlib import closing
from pathlib import Path
from statistics import median

from torch.profiler import ProfilerActivity, profile

from benchmarks.measuring import quieten
from benchmarks.shapes import write_reported_setup
from benchmarks.timing import now
from rlhf.config import with_overrides
from rlhf.engine.start import start_engine
from rlhf.loop.observer import Observer
from rlhf.tasks.train import assemble


def measure(models: Path, gather: bool) -> None:
    folder = models / f"gather-{gather}"
    settings = {
        "output_dir": str(folder),
        "actor": {"model": str(models / "actor"), "zero_stage": 3},
        "reward": {"model": str(models / "reward")},
        "data": {"path": str(models / "prompts.jsonl")},
        "generation": {"max_answer_tokens": 64},
        "train": {"batch_size": 8, "gather_for_rollout": gather},
        "guards": {"probe_answers": 2},
    }
    config = with_overrides(settings, [])
    engine = start_engine(config)[0]
    trainer = assemble(config, engine, Observer(), folder, resume=False)
    with closing(trainer.recorder):
        seconds = []
        for _ in range(3):
            start = now()
            trainer.task.roll_out(0)
            seconds.append(now() - start)
        with profile(activities=[ProfilerActivity.CPU]) as profiled:
            rollout = trainer.task.roll_out(0)
    if engine.ranks.is_main:
        collectives = sum(event.name.startswith("c10d::") for event in profiled.events())
        longest = max(answer.tokens for answer in rollout.stats)
        print(
            f"{gather=}: {collectives} collectives for {longest} tokens, "
            f"{median(seconds):.1f} s ({min(seconds):.1f} to {max(seconds):.1f})",
            flush=True,
        )


def main() -> None:
    quieten()
    with tempfile.TemporaryDirectory() as scratch:
        write_reported_setup(Path(scratch), "125m", "tiny")  # seeded, so every rank writes the same weights
        for gather in (False, True):
            measure(Path(scratch), gather)


if __name__ == "__main__":
    main()
