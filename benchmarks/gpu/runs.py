"""Training steps, their memory, and a rollback and a resume."""

import importlib.util
import json
import math
import shutil
import subprocess
import sys
from collections.abc import Iterator
from contextlib import closing
from pathlib import Path
from statistics import median

import torch
from safetensors.torch import load_file

import rlhf
from benchmarks.gpu.bench import DEVICE, Bench
from benchmarks.measuring import read_rows
from benchmarks.timing import assembled, in_fresh_process, time_our_steps
from rlhf.config import dump_config, with_overrides
from rlhf.engine.start import DTYPES
from rlhf.loop.ending import finish
from rlhf.models.memory import estimate_memory

LORA = ["actor.lora_rank=16", "critic.lora_rank=16"]
_MOST_MISMATCH = 1.0
"""Nats, at the worst token."""
_PHASES = ("generation", "reference", "reward", "critic", "actor", "optimizers")


def steps(bench: Bench) -> Iterator[tuple[bool, str]]:
    for dtype in bench.dtypes:
        yield timed_steps(bench, "opt-1.3b", dtype, [], "all weights", with_profile=dtype == bench.dtypes[0])
    for shape in ("opt-1.3b", "qwen-1.5b"):
        yield timed_steps(bench, shape, bench.dtypes[-1], LORA, "LoRA")


def timed_steps(
    bench: Bench, shape: str, dtype: str, more: list[str], label: str, with_profile: bool = False
) -> tuple[bool, str]:
    """It passes if an update is applied, sampling agrees with training, and the estimate is near the peak."""
    settings, overrides = bench.settings("steps", shape), [f"train.dtype={dtype}", *more, *bench.overrides]
    timings = in_fresh_process(time_our_steps, settings, overrides, False, with_profile)
    shutil.rmtree(settings["output_dir"])
    config = with_overrides(settings, overrides)
    estimate = estimate_memory(config, DTYPES[dtype], DEVICE.type, 1, bench.length).peak_gb
    seconds = {phase: median(step[phase] for step in timings.steps) for phase in ("step", *_PHASES)}
    tokens = config.train.batch_size * median(timings.answer_tokens)
    applied = [row for row in timings.rows if row["applied"]]
    mismatch = max((row["logprob_mismatch"] for row in applied), default=math.inf)
    return (
        mismatch < _MOST_MISMATCH and (DEVICE.type == "cpu" or abs(estimate / timings.peak_gb - 1) <= 0.2),
        f"{shape} {dtype}, {label}: {seconds['step']:.2f} s a step "
        f"({', '.join(f'{phase} {seconds[phase]:.2f}' for phase in _PHASES)}), "
        f"{tokens / seconds['step']:,.0f} answer tokens/s; peak {timings.peak_gb:.1f} GB, estimated "
        f"{estimate:.1f}; {len(applied)} of {len(timings.rows)} updates applied; first KL "
        f"{timings.rows[0]['kl']:.1e}; logprob_mismatch {mismatch:.2g}",
    )


def _gap(first: Path, second: Path) -> float:
    one, other = (load_file(folder / "model.safetensors") for folder in (first, second))
    return max(float((one[name] - other[name]).abs().max()) for name in one)


def recovery(bench: Bench) -> Iterator[tuple[bool, str]]:
    """With LoRA, so that the checkpoints fit a small disk."""
    short = [*LORA, f"generation.max_answer_tokens={bench.length // 4}", "train.warmup_steps=0"]
    short += ["checkpoint.every=2", "guards.probe_answers=16", *bench.overrides]
    config = with_overrides(bench.settings("recovery"), short)
    folder, trainer = Path(config.output_dir), assembled(config)

    def spoil() -> bool:
        if trainer.progress.step == 2:
            actor = trainer.task.learners["actor"]
            name = next(iter(actor.shapes))
            actor.write(name, "weight", torch.full(actor.shapes[name], torch.inf))
        return False

    with closing(trainer.recorder):
        result = finish(trainer.supervisor, trainer.run(interrupted=spoil))
    actions = [event.action for event in result.events]
    yield result.exit_code == 0 and "rollback" in actions, f"inf in a weight: {', '.join(actions)}"

    straight, rows = (folder / "actor").rename(folder / "straight"), read_rows(folder / "metrics.jsonl")
    shutil.rmtree(folder / "checkpoints" / "step-000005")
    rlhf.train(config, resume=True)
    same = read_rows(folder / "metrics.jsonl")[-1]["reward"] == rows[-1]["reward"]
    gap, moved = _gap(straight, folder / "actor"), _gap(straight, Path(config.actor.model))
    shutil.rmtree(folder)
    yield (
        same and gap < moved / 10,
        f"resumed: weights within {gap:.1e}, where training moved them {moved:.1e}",
    )


def zero(bench: Bench) -> Iterator[tuple[bool | None, str]]:
    """On every GPU of this machine, at OPT-350m's shape. At a rate of 0 the export must equal its start."""
    if importlib.util.find_spec("deepspeed") is None:
        yield None, "DeepSpeed is not installed"
        return
    for dtype, stage, rate in ((bench.dtypes[0], 3, 1e-5), (bench.dtypes[-1], 2, 0)):
        overrides = [f"train.dtype={dtype}", f"actor.zero_stage={stage}", f"critic.zero_stage={stage}"]
        overrides += [f"actor.learning_rate={rate}", f"generation.max_answer_tokens={bench.length // 4}"]
        overrides += ["train.steps=4", "guards.probe_answers=16", "checkpoint.keep=1", *bench.overrides]
        config = with_overrides(bench.settings("zero", "opt-350m"), overrides)
        folder, file = Path(config.output_dir), bench.folder / "zero.yaml"
        file.write_text(dump_config(config))
        ranks = f"--nproc-per-node={torch.cuda.device_count() or 2}"
        command = [sys.executable, "-m", "torch.distributed.run", ranks, "-m", "rlhf", "train", str(file)]
        done = subprocess.run(command, capture_output=True, text=True)
        if done.returncode:
            yield False, f"ZeRO-{stage} {dtype}:\n{(done.stdout + done.stderr)[-4000:]}"
        else:
            moved, result = _gap(folder / "actor", Path(config.actor.model)), folder / "result.json"
            yield (
                (moved > 0) == (rate > 0) and "destroy_process_group" not in done.stderr,
                f"ZeRO-{stage} {dtype} at a rate of {rate}: {json.loads(result.read_text())['status']}, "
                f"weights moved {moved:.1e}",
            )
        shutil.rmtree(folder, ignore_errors=True)
