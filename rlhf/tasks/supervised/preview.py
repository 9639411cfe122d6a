"""`rlhf check` of the stages before RL: the rows as the model reads them, its size, and the time."""

import time
from collections.abc import Callable
from dataclasses import asdict
from pathlib import Path
from typing import Any

import psutil
import torch

from rlhf.config import Config
from rlhf.config.stage_configs import stage_configs
from rlhf.data.prompts import load_prompts
from rlhf.engine.start import plain_engine
from rlhf.loop.schedule import total_steps
from rlhf.models import files
from rlhf.models.memory import GB, estimate_disk
from rlhf.tasks.supervised.setting_up import read_task

_EXAMPLES = 8


def preview(config: Config, note: Callable[[str], None]) -> dict[str, Any]:
    configs = (
        stage_configs(config, Path(), trained=False) if config.task == "pipeline" else {config.task: config}
    )
    stages = {}
    for stage, own in configs.items():
        stages[stage] = _prompts(own, note) if stage == "rl" else _supervised(own, note)
    findings = [found for checked in stages.values() for found in checked.pop("findings", ())]
    return {"task": config.task, "stages": stages, "findings": findings}


def _prompts(config: Config, note: Callable[[str], None]) -> dict[str, Any]:
    """RL's models do not exist yet."""
    prompts = load_prompts(config.data, files.load_tokenizer(config.actor.model), config.seed)
    for line in prompts.notes:
        note(line)
    steps = total_steps(config.train, len(prompts.train) * config.answers_per_prompt)
    return {"train": len(prompts.train), "held_out": len(prompts.held_out), "steps": steps}


def _supervised(config: Config, note: Callable[[str], None]) -> dict[str, Any]:
    engine, remarks = plain_engine(config)
    for remark in remarks:
        note(remark)
    task = read_task(config, engine, note)
    checkpoint_gb, _, weights_gb, _ = estimate_disk(config)
    checked = {
        "train": task.examples,
        "held_out": len(task.data.held_out),
        "steps": (steps := total_steps(config.train, task.examples)),
        "examples": [task.shown(row) for row in task.data.train[:_EXAMPLES]],
        "checkpoint_gb": checkpoint_gb,
        "state_gb": weights_gb + checkpoint_gb,  # the gradients are as large as a checkpoint's weights
    }
    is_gpu = engine.device.type == "cuda"
    if weights_gb > (torch.cuda.mem_get_info()[0] if is_gpu else psutil.virtual_memory().available) / GB:
        note("The model and the time were not checked: its weights do not fit in one process.")
        return checked
    task.load()
    findings = task.begin(None) + task.verdict(0).findings
    start = time.perf_counter()
    with task.learner.inference():
        for _, batch in task.passes(task.examples_at(0)):
            task.learner(batch).sum().item()
    seconds = 3 * (time.perf_counter() - start)
    return checked | {"run_seconds": seconds * steps, "findings": [asdict(found) for found in findings]}
