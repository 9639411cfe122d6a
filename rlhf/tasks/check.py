"""Everything that can be known before step 1, with no update made and nothing written."""

import math
import time
from contextlib import closing
from dataclasses import asdict
from statistics import fmean, pstdev
from tempfile import TemporaryDirectory
from typing import Any

import torch

from rlhf.config import Config
from rlhf.core.errors import InputError
from rlhf.core.findings import Finding
from rlhf.data.encoder import spelled
from rlhf.data.prompt import Prompt
from rlhf.guards.detectors import unfit_from_the_start
from rlhf.guards.stalls import dead_reward
from rlhf.loop.observer import Observer
from rlhf.loop.schedule import total_steps
from rlhf.models.batch import read_spans
from rlhf.models.learners import require_trainable
from rlhf.rewards.total import Scores
from rlhf.runs.folder import choose_folder
from rlhf.runs.from_memory import on_disk_for_now
from rlhf.tasks.inputs import Inputs, read_inputs, require_disk
from rlhf.tasks.planning import Machine, does_not_fit, free_and_total_gb, note_an_unsharded_critic, plan
from rlhf.tasks.rl.batches import flat_group_share
from rlhf.tasks.rl.task import RLTask
from rlhf.tasks.stored_run import start_alone
from rlhf.tasks.supervised.preview import plan_stages, preview

_JUNK_PAIRS = 32
_EXAMPLES = 8
_GROUPS = 12
_UNCHECKED = "The reference, the reward and the time were not checked"


def check(config: Config, observer: Observer, on: str | None = None) -> dict[str, Any]:
    """`on` names another machine, for which the run is only planned."""
    with on_disk_for_now(config) as readable:
        if on and config.task == "rl":
            return _check_for(Machine.named(on, readable), readable, observer)
        if on:
            return plan_stages(readable, on, observer.note)
        return _check(readable, observer) if config.task == "rl" else preview(readable, observer.note)


def _check_for(machine: Machine, config: Config, observer: Observer) -> dict[str, Any]:
    inputs = read_inputs(config, observer.note)
    require_trainable(config, "actor", config.actor.model)
    checked = _planned(inputs, machine, machine.device_type, observer)
    unchecked = f"{_UNCHECKED}: for that, run `rlhf check` there, without --on."
    return checked | {"findings": checked["warnings"], "warnings": [], "unchecked": unchecked}


def _planned(inputs: Inputs, machine: Machine, device: str, observer: Observer) -> dict[str, Any]:
    """What needs no weights."""
    note_an_unsharded_critic(inputs.config, machine, observer.note)
    estimate, prompts = plan(inputs, machine), inputs.prompts
    return {
        "findings": [],
        "warnings": [asdict(finding) for finding in does_not_fit(estimate)],
        "prompts": {
            "train": len(prompts.train),
            "held_out": len(prompts.held_out),
            "longest": prompts.longest,
        },
        "prompt_examples": [spelled(inputs.tokenizer, each.tokens) for each in prompts.train[:_EXAMPLES]],
        "reward_examples": {},
        "device": device,
        "dtype": str(machine.dtype).removeprefix("torch."),
        "reference": None,
        "reward": None,
        "reward_parts": {},
        "flat_group_share": None,
        "estimate": {**estimate, "step_seconds": None, "run_seconds": None},
        "unchecked": None,
    }


def _check(config: Config, observer: Observer) -> dict[str, Any]:
    inputs, engine = start_alone(config, observer.note)
    try:
        require_disk(inputs, choose_folder(config.output_dir, resume=False))
    except InputError as error:
        observer.note(str(error))  # the config may be about to be resumed, or run on another machine
    ranks = min(max(1, torch.cuda.device_count()), config.train.batch_size)
    checked = _planned(inputs, Machine.of(engine, ranks), str(engine.device), observer)
    estimate, examples = checked["estimate"], list(inputs.prompts.train[:_EXAMPLES])
    to_load = estimate["parts"]["weights_gb"] + estimate["parts"]["sampling_gb"]
    free = free_and_total_gb(engine.device)[0]
    if to_load > free:
        reason = f"one process needs {to_load:.1f} GB to sample from the models, and {free:.1f} GB are free"
        return checked | {"unchecked": f"{_UNCHECKED}: {reason}."}
    try:
        with TemporaryDirectory() as folder:  # for a server's log and weights
            elsewhere = inputs._replace(config=inputs.config.model_copy(update={"output_dir": folder}))
            with closing(RLTask(elsewhere, engine, observer.note)) as task:
                measured, timing = _measure(task, examples)
    except torch.OutOfMemoryError:
        return checked | {"unchecked": f"{_UNCHECKED}: one process ran out of memory with the models."}
    measured["warnings"] += checked["warnings"]
    return checked | measured | {"estimate": estimate | timing}


def _measure(task: RLTask, examples: list[Prompt]) -> tuple[dict[str, Any], dict[str, float]]:
    warnings = task.begin(None, _JUNK_PAIRS)
    verdict = task.verdict(0)
    findings = [*unfit_from_the_start(task.config, verdict.findings), *warnings]
    baseline, profile = task.baseline, task.reward_profile
    if baseline.calibration.mean is None:
        findings.append(Finding("non_finite", 0, "The reward gave no finite score to any answer. Fix it."))
    seconds, step_scores = _rehearse_step(task)
    flat_share = _flat_group_share(task, step_scores)
    dead = dead_reward(task.variation, task.config, 0) if baseline.calibration.mean is not None else []
    measured = {
        "findings": [asdict(finding) for finding in findings],
        "warnings": [asdict(finding) for finding in (*verdict.warnings, *dead)],
        "reference": baseline.summary(),
        "reward": asdict(profile) if profile else None,
        "reward_parts": {name: _spread(scores) for name, scores in task.reference_scores.sources.items()},
        "flat_group_share": flat_share,
        "reward_examples": task.parts.reward.readings(examples, "(the answer)"),
    }
    return measured, {
        "step_seconds": seconds,
        "run_seconds": seconds * total_steps(task.config.train, task.examples),
    }


def _spread(scores: list[float]) -> dict[str, float | None]:
    given = list(filter(math.isfinite, scores))
    return {
        "mean": fmean(given) if given else None,
        "spread": pstdev(given) if given else None,
        "scored_share": len(given) / len(scores),
    }


def _flat_group_share(task: RLTask, first_step: Scores) -> float | None:
    """Over as many first steps as hold a few groups. Their scores may also show a part to vary."""
    size, batch = task.config.answers_per_prompt, task.config.train.batch_size
    later = range(batch, _GROUPS * size, batch) if size > 1 else ()
    steps = [first_step, *(task.score(task.roll_out(position, with_kl=False)) for position in later)]
    for scores in steps:
        task.variation.observe(scores.sources)
    return flat_group_share([score for scores in steps for score in scores.total], size)


def _rehearse_step(task: RLTask) -> tuple[float, Scores]:
    """Its seconds are a rollout's, plus three times a forward pass of each learner for its update."""
    task.parts.reward.seed(1)
    start = time.perf_counter()
    rollout = task.roll_out(0, with_kl=task.kl.coefficient() > 0)
    scores = task.score(rollout)
    sampled = time.perf_counter()
    for model in task.learners.values():
        for answer in rollout.answers:
            read_spans(model, [answer.span])[0].sum().item()
    return sampled - start + 3 * task.config.ppo.epochs * (time.perf_counter() - sampled), scores
