"""Judges any model, from any trainer, against the one it started from."""

from typing import Any

from rlhf.config import with_overrides
from rlhf.config.yaml_file import Overrides
from rlhf.judge.judge import Judge
from rlhf.loop.observer import Observer
from rlhf.runs.from_memory import on_disk_for_now
from rlhf.tasks.audit_answers import audit_outcome
from rlhf.tasks.rl.parts import load_sampler
from rlhf.tasks.stored_run import start_alone


def audit(model: Any, reference: Any, data: Any, overrides: Overrides, observer: Observer) -> dict[str, Any]:
    settings = {
        "actor": model if isinstance(model, dict) else {"model": model},  # a dictionary adds a tokenizer
        "reference": reference if isinstance(reference, dict) else {"model": reference},
        "data": {"path": data, "held_out": 0},
        "generation": {"max_answer_tokens": 64},
        "reward": {"function": "unused:unused"},  # a config needs one, and it is never loaded
    }
    with on_disk_for_now(with_overrides(settings, overrides)) as config:
        inputs, engine = start_alone(config, observer.note)
        actor, sampler = load_sampler(inputs, engine, observer.note, trainable=False)
    observer.note("Reading the answers of both models")
    prompts = inputs.prompts
    judge = Judge(inputs.config, sampler, prompts.train, [])
    verdict = judge.verdict(actor, 0)
    read = (judge.held_out_reference, verdict.rollout) if verdict.rollout else ()
    return audit_outcome(verdict, [rollout.readings for rollout in read if rollout], inputs.config.goal)
