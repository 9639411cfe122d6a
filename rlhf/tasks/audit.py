"""Judges any model, from any trainer, against the one it started from."""

from dataclasses import asdict
from typing import Any

from rlhf.config import with_overrides
from rlhf.engine.start import plain_engine
from rlhf.judge.judge import Judge
from rlhf.loop.observer import Observer
from rlhf.tasks.rl.inputs import read_inputs
from rlhf.tasks.rl.parts import load_sampler


def audit(model: str, reference: str, data: str, overrides: list[str], observer: Observer) -> dict[str, Any]:
    settings = {
        "actor": {"model": model},
        "reference": {"model": reference},
        "data": {"path": data, "held_out": 0},
        "generation": {"max_answer_tokens": 64},
        "guards": {"warn_only": ["kl_blowup"]},  # how far another trainer may go is its user's choice
        "reward": {"function": "unused:unused"},  # a config needs one, and it is never loaded
    }
    config = with_overrides(settings, overrides)
    engine, notes = plain_engine(config)
    for note in notes:
        observer.note(note)
    inputs = read_inputs(config, observer.note)
    actor, sampler = load_sampler(inputs, engine, observer.note, trainable=False)
    observer.note("Reading the answers of both models")
    prompts = inputs.prompts
    verdict = Judge(inputs.config, sampler, prompts.train, []).admit(actor, 0)
    found = {"findings": verdict.findings, "warnings": verdict.warnings}
    return {name: [asdict(each) for each in findings] for name, findings in found.items()} | (
        verdict.reading or {}
    )
