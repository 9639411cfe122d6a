"""Our step beside TRL's, in turn, on the same prompts. Needs TRL: 1.12 for PPO, any for GRPO.

python -m benchmarks.speed PROMPTS WORKLOAD [--steps 3] [--uncounted 1] [--dtype fp32] [key.path=value ...]

Both train with one epoch and one minibatch, on a GPU if there is one.
"""

import argparse
import tempfile
from pathlib import Path
from statistics import fmean

import torch

from benchmarks.measuring import quieten
from benchmarks.timing import Timings, in_fresh_process, now, time_our_steps
from benchmarks.trl_trainers import time_trl_steps
from benchmarks.workloads import WORKLOADS, Job
from rlhf.config.schema import CheckpointConfig, GuardsConfig
from rlhf.engine.start import DTYPES


def matmul_rate(dtype: torch.dtype) -> float:
    """Operations a second, at its best."""
    size = 8192 if torch.cuda.is_available() else 1536
    matrix = torch.randn(size, size, dtype=dtype, device="cuda" if torch.cuda.is_available() else "cpu")
    product, seconds = torch.empty_like(matrix), []
    for _ in range(30):
        start = now()
        torch.mm(matrix, matrix.T, out=product)
        seconds.append(now() - start)
    return 2 * size**3 / min(seconds)


def describe(name: str, timings: Timings, uncounted: int) -> list[float]:
    """Prints the counted steps, and returns their seconds."""
    counted = timings.steps[uncounted:]
    seconds = [step["step"] for step in counted]
    phases = (f"{part} {fmean(step[part] for step in counted):.1f}" for part in counted[0] if part != "step")
    lengths = timings.answer_tokens[uncounted:]
    each = (f"{s:.1f} s at {n:.0f}" for s, n in zip(seconds, lengths, strict=True))
    print(f"  {name}: {fmean(seconds):.1f} s a step, peak {timings.peak_gb:.2f} GB")
    print(f"    steps, at their mean answer length: {', '.join(each)}")
    print(f"    {', '.join(phases)}", flush=True)
    return seconds


def compare(job: Job, arguments: argparse.Namespace) -> None:
    uncounted, dtype = arguments.uncounted, arguments.dtype
    settings = job.settings(uncounted + arguments.steps, dtype)
    ours = in_fresh_process(time_our_steps, settings, arguments.overrides, True, False, job.prompts)
    if not all(row["applied"] for row in ours.rows):
        raise SystemExit("One of our steps made no update, so its time would not be a step's.")
    our_seconds = describe("ours", ours, uncounted)
    periodic = ours.probe_seconds / GuardsConfig().probe_every + ours.save_seconds / CheckpointConfig().every
    work, rate = job.operations(fmean(ours.answer_tokens[uncounted:])), matmul_rate(DTYPES[dtype])
    print(f"    probe {ours.probe_seconds:.1f} s, save {ours.save_seconds:.1f} s: {periodic:.1f} s a step")
    share = work / fmean(our_seconds) / rate
    print(f"    {work / 1e12:.2f} TFLOP: {share:.0%} of {rate / 1e9:.0f} GFLOPS", flush=True)
    if arguments.ours_only:
        return
    theirs = in_fresh_process(time_trl_steps, job, ours.answers, dtype)
    their_seconds = describe("TRL", theirs, uncounted)
    charged = [seconds + periodic for seconds in our_seconds]
    print(
        f"  {fmean(their_seconds) / fmean(charged):.2f}× as fast, probes and checkpoints included "
        f"({min(their_seconds) / max(charged):.2f} to {max(their_seconds) / min(charged):.2f}), "
        f"in {ours.peak_gb / theirs.peak_gb:.2f}× the memory",
        flush=True,
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("prompts", type=Path)
    parser.add_argument("workload", choices=WORKLOADS)
    parser.add_argument("overrides", nargs="*")
    parser.add_argument("--steps", type=int, default=3)
    parser.add_argument("--uncounted", type=int, default=1, help="steps before those")
    parser.add_argument("--dtype", choices=("fp32", "bf16"), default="fp32")
    parser.add_argument("--ours-only", action="store_true")
    arguments = parser.parse_intermixed_args()
    quieten()
    with tempfile.TemporaryDirectory() as scratch:
        job = Job.prepare(WORKLOADS[arguments.workload], arguments.prompts, Path(scratch))
        print(f"Prompts of {[len(prompt.tokens) for prompt in job.prompts]} tokens", flush=True)
        compare(job, arguments)


if __name__ == "__main__":
    main()
