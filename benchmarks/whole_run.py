"""A whole process of ours beside one of TRL's: imports, loading, training and the export. Needs TRL.

python -m benchmarks.whole_run PROMPTS_FILE WORKLOAD [--steps 30] [--dtype fp32] [key.path=value ...]

Ours has all its defaults, the judge and the evaluation among them. Each side samples its own answers.
"""

import argparse
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import rlhf
from benchmarks.measuring import quieten
from benchmarks.timing import in_fresh_process
from benchmarks.workloads import WORKLOADS, Job
from rlhf.config import with_overrides


def train_ours(settings: dict[str, Any], overrides: list[str]) -> None:
    quieten()
    result = rlhf.train(with_overrides(settings, overrides))
    if result.steps < settings["train"]["steps"] or result.exported_step is None:
        raise RuntimeError(f"A run that was cut short cannot be timed: {result.message}")
    print(result.message, flush=True)


def train_trl(job: Job, steps: int, dtype: str, passes: int) -> None:
    from benchmarks.trl_trainers import trl_trainer  # here, so that our process does not import it

    trainer = trl_trainer(job, job.pool, steps, dtype, passes)
    trainer.train()
    trainer.save_model()
    print(f"TRL took {trainer.state.global_step} steps.", flush=True)


def seconds_of(work: Callable[..., None], *arguments: Any) -> float:
    start = time.monotonic()
    in_fresh_process(work, *arguments)
    return time.monotonic() - start


def megabytes(folder: Path) -> float:
    return sum(path.stat().st_size for path in folder.rglob("*") if path.is_file()) / 1e6


def time_ours(job: Job, arguments: argparse.Namespace) -> float:
    settings = job.settings(arguments.steps, arguments.dtype)
    seconds, run = seconds_of(train_ours, settings, arguments.overrides), Path(settings["output_dir"])
    parts = (f"{part.name}/ {megabytes(part):.0f}" for part in sorted(run.iterdir()) if part.is_dir())
    print(f"ours: {seconds:.0f} s; {megabytes(run):.0f} MB ({', '.join(parts)})")
    print(f"  {megabytes(run) / megabytes(run / 'actor'):.2f}× its actor/", flush=True)
    return seconds


def time_trl(job: Job, arguments: argparse.Namespace) -> float:
    seconds = seconds_of(train_trl, job, arguments.steps, arguments.dtype, arguments.trl_passes)
    print(f"TRL: {seconds:.0f} s", flush=True)
    return seconds


def main() -> None:
    sides = {"ours": time_ours, "trl": time_trl}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("prompts", type=Path)
    parser.add_argument("workload", choices=WORKLOADS)
    parser.add_argument("overrides", nargs="*")
    parser.add_argument("--steps", type=int, default=30)
    parser.add_argument("--dtype", choices=("fp32", "bf16"), default="fp32")
    parser.add_argument("--trl-passes", type=int, default=1, help="parts in which TRL trains on a batch")
    parser.add_argument("--only", choices=sides)
    arguments = parser.parse_intermixed_args()
    if WORKLOADS[arguments.workload].answers % arguments.trl_passes:
        parser.error("--trl-passes has to divide the workload's batch.")
    quieten()
    with tempfile.TemporaryDirectory() as scratch:
        job = Job.prepare(WORKLOADS[arguments.workload], arguments.prompts, Path(scratch))
        if arguments.only:
            sides[arguments.only](job, arguments)
        else:
            ours, theirs = time_ours(job, arguments), time_trl(job, arguments)
            print(f"Ours is {theirs / ours:.2f}× as fast.")


if __name__ == "__main__":
    main()
