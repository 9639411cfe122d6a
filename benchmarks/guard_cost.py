"""The share of a run that judging takes, from the first step to the export.

python -m benchmarks.guard_cost CONFIG.yaml [key.path=value ...]
"""

import sys
import tempfile
import time
from functools import wraps

from rlhf.loop.keeper import Keeper

import rlhf
from benchmarks.measuring import quieten
from rlhf.config import load_config
from rlhf.judge.judge import Judge
from rlhf.loop.trainer import Trainer
from rlhf.tasks.rl.task import RLTask

JUDGING = {Judge: ("probe", "glance", "admit"), Keeper: ("copy", "place"), RLTask: ("mean_reward",)}


def main() -> None:
    calls: list[tuple[str, float, float]] = []

    def watch(owner: type, name: str) -> None:
        original = getattr(owner, name)

        @wraps(original)
        def timed(*args, **kwargs):
            start = time.process_time()
            try:
                return original(*args, **kwargs)
            finally:
                calls.append((name, start, time.process_time() - start))

        setattr(owner, name, timed)

    for owner, names in (*JUDGING.items(), (Trainer, ("run",))):
        for name in names:
            watch(owner, name)
    quieten()
    with tempfile.TemporaryDirectory() as scratch:
        result = rlhf.train(load_config(sys.argv[1], [*sys.argv[2:], f"output_dir={scratch}"]))
    total = time.process_time() - next(start for name, start, _ in calls if name == "run")
    judging = [(name, seconds) for name, _, seconds in calls if name != "run"]
    counts = ", ".join(f"{name} ×{sum(called == name for called, _ in judging)}" for name in JUDGING[Judge])
    share = sum(seconds for _, seconds in judging) / total
    print(f"{result.steps} steps, {total:.0f} s of processor time: judging took {share:.1%} ({counts})")


if __name__ == "__main__":
    main()
