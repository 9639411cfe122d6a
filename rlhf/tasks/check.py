"""Everything that can be known before step 1, with no update made and nothing written."""

import math
import time
from collections.abc import Iterator
from dataclasses import asdict
from itertools import accumulate
from typing import Any

import psutil
import torch

from rlhf.config import Config, with_overrides
from rlhf.core.errors import InputError
from rlhf.core.findings import Finding
from rlhf.data.encoder import spelled
from rlhf.data.prompt import Prompt
from rlhf.engine.base import Engine
from rlhf.guards.detectors import unfit_from_the_start
from rlhf.loop.observer import Observer
from rlhf.loop.schedule import total_steps
from rlhf.models.batch import read_spans
from rlhf.models.memory import GB, estimate_memory
from rlhf.runs.folder import choose_folder
from rlhf.runs.from_memory import on_disk_for_now
from rlhf.tasks.rl.inputs import Inputs, require_disk
from rlhf.tasks.rl.task import RLTask
from rlhf.tasks.stored_run import start_alone
from rlhf.tasks.supervised.preview import preview

_JUNK_PAIRS = 32
_EXAMPLES = 8
_UNCHECKED = "The reference, the reward and the time were not checked"


def check(config: Config, observer: Observer) -> dict[str, Any]:
    with on_disk_for_now(config) as readable:
        return _check(readable, observer) if config.task == "rl" else preview(readable, observer.note)


def _check(config: Config, observer: Observer) -> dict[str, Any]:
    inputs, engine = start_alone(config, observer.note)
    try:
        require_disk(inputs, choose_folder(config.output_dir, resume=False))
    except InputError as error:
        observer.note(str(error))  # the config may be about to be resumed, or run on another machine
    estimate, prompts = _estimate(inputs, engine), inputs.prompts
    examples = list(prompts.train[:_EXAMPLES])
    checked: dict[str, Any] = {
        "findings": [],
        "warnings": [],
        "prompts": {
            "train": len(prompts.train),
            "held_out": len(prompts.held_out),
            "longest": prompts.longest,
        },
        "prompt_examples": [spelled(inputs.tokenizer, prompt.tokens) for prompt in examples],
        "reward_examples": {},
        "device": str(engine.device),
        "dtype": str(engine.dtype).removeprefix("torch."),
        "reference": None,
        "reward": None,
        "estimate": {**estimate, "step_seconds": None, "run_seconds": None},
        "unchecked": None,
    }
    to_load = estimate["parts"]["weights_gb"] + estimate["parts"]["sampling_gb"]
    free = _free_and_total_gb(engine.device)[0]
    if to_load > free:
        reason = f"one process needs {to_load:.1f} GB to sample from the models, and {free:.1f} GB are free"
        return checked | {"unchecked": f"{_UNCHECKED}: {reason}."}
    try:
        measured, timing = _measure(RLTask(inputs, engine, observer.note), examples, observer)
    except torch.OutOfMemoryError:
        return checked | {"unchecked": f"{_UNCHECKED}: one process ran out of memory with the models."}
    return checked | measured | {"estimate": estimate | timing}


def _estimate(inputs: Inputs, engine: Engine) -> dict[str, Any]:
    config, longest = inputs.config, inputs.prompts.longest
    total = _free_and_total_gb(engine.device)[1]
    ranks = min(max(1, torch.cuda.device_count()), config.train.batch_size)

    def peak_with(overrides: list[str]) -> float:
        changed = with_overrides(config.model_dump(), overrides)
        return estimate_memory(changed, engine.dtype, engine.device.type, ranks, longest).peak_gb

    alone = estimate_memory(config, engine.dtype, engine.device.type, 1, longest)
    rank_gb = peak_with([]) if ranks > 1 else alone.peak_gb
    fitting = (
        tried for tried in accumulate(_remedies(config, ranks, longest)) if peak_with(tried) < 0.9 * total
    )
    remedies = [] if rank_gb <= total else next(fitting, None)
    parts = asdict(alone)
    return {
        "memory_gb": parts.pop("peak_gb"),
        "device_memory_gb": total,
        "checkpoint_gb": parts.pop("checkpoint_gb"),
        "export_gb": parts.pop("export_gb"),
        "parts": parts,
        "ranks": ranks,
        "rank_memory_gb": rank_gb,
        "settings_to_fit": remedies,
    }


def _remedies(config: Config, ranks: int, longest_prompt: int) -> Iterator[list[str]]:
    """Overrides that save memory. Those that leave the result as it is come first."""
    learners = config.learners
    one_answer = longest_prompt + config.generation.max_answer_tokens
    if (config.train.micro_batch_tokens or math.inf) > one_answer:
        yield [f"train.micro_batch_tokens={one_answer}"]
    if ranks > 1:
        yield [f"{name}.zero_stage=3" for name, own in learners.items() if own.zero_stage < 3]
    yield [
        f"{name}.gradient_checkpointing=true"
        for name, own in learners.items()
        if not own.gradient_checkpointing
    ]
    yield [f"{name}.lora_rank=16" for name, own in learners.items() if not own.lora_rank]


def _free_and_total_gb(device: torch.device) -> tuple[float, float]:
    host = psutil.virtual_memory()
    free, total = torch.cuda.mem_get_info() if device.type == "cuda" else (host.available, host.total)
    return free / GB, total / GB


def _measure(
    task: RLTask, examples: list[Prompt], observer: Observer
) -> tuple[dict[str, Any], dict[str, float]]:
    warnings = task.begin(None, _JUNK_PAIRS)
    verdict = task.verdict(0)
    findings = [*unfit_from_the_start(task.config, verdict.findings), *warnings]
    baseline, profile = task.baseline, task.reward_profile
    if baseline.calibration.mean is None:
        findings.append(Finding("non_finite", 0, "The reward gave no finite score to any answer. Fix it."))
    elif baseline.calibration.std is None:
        observer.note(
            "Every answer of the reference gets the same score: nothing is learned until one differs."
        )
    seconds = _seconds_a_step(task)
    measured = {
        "findings": [asdict(finding) for finding in findings],
        "warnings": [asdict(finding) for finding in verdict.warnings],
        "reference": baseline.summary(),
        "reward": asdict(profile) if profile else None,
        "reward_examples": task.parts.reward.readings(examples, "(the answer)"),
    }
    return measured, {
        "step_seconds": seconds,
        "run_seconds": seconds * total_steps(task.config.train, task.examples),
    }


def _seconds_a_step(task: RLTask) -> float:
    """A timed rollout, plus three times a timed forward pass of each learner for its update."""
    start = time.perf_counter()
    rollout = task.roll_out(0, with_kl=task.kl.coefficient() > 0)
    task.score(rollout)
    sampled = time.perf_counter()
    for model in task.learners.values():
        for answer in rollout.answers:
            read_spans(model, [answer.span])[0].sum().item()
    return sampled - start + 3 * task.config.ppo.epochs * (time.perf_counter() - sampled)
