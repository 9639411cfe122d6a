"""`rlhf check` of the stages before RL: the rows as the model reads them, its size, and the time."""

import time
from collections.abc import Callable
from dataclasses import asdict
from pathlib import Path
from typing import Any

import psutil
import torch

from rlhf.config import Config
from rlhf.config.pipeline import Stage
from rlhf.config.stage_configs import stage_configs
from rlhf.data.prompts import PromptSet, load_prompts
from rlhf.engine.start import plain_engine
from rlhf.loop.schedule import total_steps
from rlhf.models import files
from rlhf.models.learners import require_trainable
from rlhf.models.memory import GB, estimate_disk
from rlhf.tasks.inputs import Inputs, read_inputs
from rlhf.tasks.planning import Machine, does_not_fit, plan
from rlhf.tasks.supervised.setting_up import read_task

_EXAMPLES = 8


def preview(config: Config, note: Callable[[str], None]) -> dict[str, Any]:
    stages = {}
    for stage, own in _stages(config).items():
        stages[stage] = _prompts(own, note) if stage == "rl" else _supervised(own, note)
    findings = [found for checked in stages.values() for found in checked.pop("findings", ())]
    return {"task": config.task, "stages": stages, "findings": findings}


def plan_stages(config: Config, on: str, note: Callable[[str], None]) -> dict[str, Any]:
    """For the machine that `on` names. The `estimate` at the top is what all the stages need of it."""
    stages: dict[Stage, dict[str, Any]] = {}
    findings: list[dict[str, Any]] = []
    for stage, own in _stages(config).items():
        if stage == "rl":
            inputs = read_inputs(own, note)
        else:
            task = read_task(own, plain_engine(own)[0], note)
            require_trainable(own, task.name, str(task.settings.model))
            inputs = Inputs(task.config, task.tokenizer, task.data)
        prefix = f"pipeline.{stage}." if config.task == "pipeline" else ""
        estimate = plan(inputs, Machine.named(on, own), prefix)
        stages[stage] = _sizes(own, inputs.prompts) | {"estimate": estimate}
        findings += map(asdict, does_not_fit(estimate, f"The {stage} stage" if prefix else "This run"))
    estimates = [own["estimate"] for own in stages.values()]
    overall = max(estimates, key=lambda each: each["rank_memory_gb"]) | {
        "host_memory_gb": max(each["host_memory_gb"] for each in estimates),
        "disk_gb": sum(each["disk_gb"] for each in estimates),  # each stage's folder stays
    }
    return {"task": config.task, "stages": stages, "estimate": overall, "findings": findings}


def _stages(config: Config) -> dict[Stage, Config]:
    if config.task == "pipeline":
        return stage_configs(config, Path(), trained=False)
    return {config.task: config}


def _sizes(config: Config, rows: PromptSet) -> dict[str, Any]:
    steps = total_steps(config.train, len(rows.train) * config.answers_per_prompt)
    return {"train": len(rows.train), "held_out": len(rows.held_out), "steps": steps}


def _prompts(config: Config, note: Callable[[str], None]) -> dict[str, Any]:
    """RL's models do not exist yet."""
    prompts = load_prompts(config.data, files.load_tokenizer(config.actor.model), config.seed)
    for line in prompts.notes:
        note(line)
    return _sizes(config, prompts)


def _supervised(config: Config, note: Callable[[str], None]) -> dict[str, Any]:
    engine, remarks = plain_engine(config)
    for remark in remarks:
        note(remark)
    task = read_task(config, engine, note)
    checkpoint_gb, _, weights_gb, _ = estimate_disk(config)
    checked: dict[str, Any] = _sizes(config, task.data) | {
        "examples": [task.shown(row) for row in task.data.train[:_EXAMPLES]],
        "checkpoint_gb": checkpoint_gb,
        "state_gb": weights_gb + checkpoint_gb,  # the gradients are as large as a checkpoint's weights
    }
    is_gpu = engine.device.type == "cuda"
    if weights_gb > (torch.cuda.mem_get_info()[0] if is_gpu else psutil.virtual_memory().available) / GB:
        note("The model and the time were not checked: its weights do not fit in one process.")
        return checked
    task.load()
    findings = task.begin(None) + task.verdict(0, "probe").findings
    start = time.perf_counter()
    with task.learner.inference():
        for _, batch in task.passes(task.examples_at(0)):
            task.learner(batch).sum().item()
    seconds = 3 * (time.perf_counter() - start)
    return checked | {
        "run_seconds": seconds * checked["steps"],
        "findings": [asdict(found) for found in findings],
    }
