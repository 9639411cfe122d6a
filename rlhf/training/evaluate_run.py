"""Evaluates the actor that a finished run exported."""

import json
from dataclasses import asdict
from functools import partial
from pathlib import Path
from typing import Any

from rlhf.config import load_config
from rlhf.engine.start import plain_engine
from rlhf.errors import InputError
from rlhf.guards import detectors
from rlhf.guards.health import Health
from rlhf.training.evaluation import Evaluator
from rlhf.training.observer import Observer
from rlhf.training.parts import load_parts, read_inputs
from rlhf.training.trainer import seed_user_code


def evaluate_run(run_dir: Path, overrides: list[str], answers: int, observer: Observer) -> dict[str, Any]:
    if not (run_dir / "config.yaml").is_file() or not (run_dir / "actor").is_dir():
        raise InputError(
            f"{run_dir} holds no config.yaml and actor/. Give the folder of a run that has ended."
        )
    config = load_config(run_dir / "config.yaml", overrides)
    config.reference.model = config.reference.model or config.actor.model
    config.actor.model, config.actor.lora_rank = str(run_dir / "actor"), 0
    # Greedy decoding would hide the distribution that the actor has learned.
    config.generation.temperature = config.generation.temperature or 1.0
    engine, notes = plain_engine(config)
    for note in notes:
        observer.note(note)
    inputs = read_inputs(config, observer.note)
    parts = load_parts(inputs, engine, observer.note, partial(engine.frozen, shard=False, offload=False))
    seed_user_code(config.seed, 0, 0)
    evaluator = Evaluator(parts, answers)
    summary, rollout = evaluator.evaluate()
    step = _exported_step(run_dir)
    findings = detectors.detect(
        Health.of(rollout.stats), Health.of(evaluator.reference[0].stats), step, config.kl.target
    )
    if rollout.fault:
        findings = [detectors.finding("non_finite", step, f"Non-finite {rollout.fault}")]
    return {"findings": [asdict(finding) for finding in findings], **summary}


def _exported_step(run_dir: Path) -> int:
    try:
        return int(json.loads((run_dir / "result.json").read_bytes())["exported_step"])
    except (OSError, ValueError, KeyError, TypeError):
        return 0
