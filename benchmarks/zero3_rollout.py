"""A ZeRO-3 rollout with the weights gathered for each token, and gathered once.

deepspeed --num_gpus 2 --module benchmarks.zero3_rollout WORLD

WORLD is a folder with actor/, reward/ and prompts.jsonl, such as the `models` folder of `rlhf demo`.
"""

import sys
import tempfile
from pathlib import Path
from statistics import median

from torch.profiler import ProfilerActivity, profile

from benchmarks.measuring import quieten
from benchmarks.timing import now
from rlhf.config import with_overrides
from rlhf.demo.world import settings
from rlhf.engine.start import start_engine
from rlhf.training.assembly import assemble
from rlhf.training.observer import Observer


def main(world: Path) -> None:
    quieten()
    for gather in (False, True):
        with tempfile.TemporaryDirectory() as scratch:
            overrides = ["actor.zero_stage=3", f"train.gather_for_rollout={gather}", "guards.probe_answers=8"]
            config = with_overrides(settings(world, Path(scratch)), overrides)
            engine = start_engine(config)[0]
            trainer = assemble(config, engine, Observer(), Path(scratch), resume=False)
            seconds = []
            for _ in range(7):
                start = now()
                rollout = trainer.roll_out()
                seconds.append(now() - start)
            with profile(activities=[ProfilerActivity.CPU]) as profiled:
                trainer.roll_out()
            trainer.recorder.close()
        collectives = sum(event.count for event in profiled.key_averages() if event.key.startswith("c10d::"))
        if engine.ranks.is_main:
            longest = max(answer.tokens for answer in rollout.stats)
            print(f"{gather=}: {collectives} collectives, {median(seconds):.3f} s, {longest} tokens")


if __name__ == "__main__":
    main(Path(sys.argv[-1]))
