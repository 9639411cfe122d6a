"""Evaluates the actor that a finished run exported."""

import json
from dataclasses import asdict
from pathlib import Path
from typing import Any

from rlhf.config import load_config
from rlhf.core.errors import InputError
from rlhf.engine.start import plain_engine
from rlhf.judge.evaluation import Evaluator
from rlhf.judge.judge import Judge
from rlhf.loop.observer import Observer
from rlhf.tasks.rl.inputs import read_inputs
from rlhf.tasks.rl.parts import load_parts


def evaluate_run(run_dir: Path, overrides: list[str], answers: int, observer: Observer) -> dict[str, Any]:
    if not (run_dir / "config.yaml").is_file() or not (run_dir / "actor").is_dir():
        raise InputError(
            f"{run_dir} holds no config.yaml and actor/. Give the folder of a run that has ended."
        )
    config = load_config(run_dir / "config.yaml", overrides)
    config.data.whole_rows &= "whole_rows" in config.data.model_fields_set  # an older run had no such key
    config.reference.model = config.reference.model or config.actor.model
    config.actor.model, config.actor.lora_rank = str(run_dir / "actor"), 0
    engine, notes = plain_engine(config)
    for note in notes:
        observer.note(note)
    inputs = read_inputs(config, observer.note)
    actor, sampler, reward, second = load_parts(inputs, engine, observer.note, trainable=False)
    reward.seed(0)
    prompts = inputs.prompts
    summary = Evaluator(sampler, [reward, *second], prompts, answers).evaluate(actor)
    verdict = Judge(inputs.config, sampler, prompts.train, prompts.held_out).admit(
        actor, _exported_step(run_dir)
    )
    return {
        "findings": [asdict(finding) for finding in verdict.findings],
        "warnings": [asdict(finding) for finding in verdict.warnings],
        **summary,
        "judge": verdict.reading,
    }


def _exported_step(run_dir: Path) -> int:
    try:
        return int(json.loads((run_dir / "result.json").read_bytes())["exported_step"])
    except (OSError, ValueError, KeyError, TypeError):
        return 0
