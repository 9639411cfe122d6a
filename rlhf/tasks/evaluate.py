"""Evaluates what a run exported, or one of its checkpoints."""

from dataclasses import asdict, replace
from typing import Any

from rlhf.config import Config
from rlhf.config.yaml_file import Overrides, by_key
from rlhf.core.errors import InputError
from rlhf.judge.evaluation import Evaluator
from rlhf.judge.judge import Judge
from rlhf.loop.observer import Observer
from rlhf.runs.from_memory import on_disk_for_now
from rlhf.tasks.rl.parts import load_parts
from rlhf.tasks.stored_run import StoredRun, whole_of


def evaluate_run(run: StoredRun, overrides: Overrides, answers: int, observer: Observer) -> dict[str, Any]:
    """Data that the overrides name is used whole, unless they also give a share to hold out."""
    changes = by_key(overrides)
    if (held_out := changes.pop("data.held_out_path", None)) is not None:
        changes["data.path"] = held_out
        changes.pop("data.held_out", None)
    data = changes.get("data.path")
    is_whole = data is not None and "data.held_out" not in changes
    config = run.config(whole_of(data) | changes if is_whole else changes)
    if not config.reward.sources:
        raise InputError(
            f"{run.path} had no reward to score answers by. Add one, as in reward.model=MODEL, or judge the "
            "answers alone with `rlhf audit`."
        )
    with on_disk_for_now(config) as readable:
        evaluation = _evaluate(run, readable, answers, is_whole, observer)
    return evaluation | {"data": config.data.model_dump()["path"] if is_whole else None}


def _evaluate(
    run: StoredRun, config: Config, answers: int, is_whole: bool, observer: Observer
) -> dict[str, Any]:
    inputs, engine = run.start(config, observer.note)
    prompts = inputs.prompts
    if is_whole:
        prompts, answers = replace(prompts, held_out=prompts.train), max(answers, len(prompts.train))
    actor, sampler, reward, second = load_parts(
        inputs, engine, observer.note, trainable=run.has_checkpoint_to_load
    )
    run.restore(actor)
    model = f"step {run.step}" if run.has_checkpoint_to_load else config.actor.model
    asked = min(answers, len(prompts.held_out or prompts.train))
    observer.note(
        f"Setting {model} against {config.reference.model}: {answers:,} answers to {asked:,} prompts"
    )
    reward.seed(0)
    judge = Judge(inputs.config, sampler, prompts.train, prompts.held_out)
    verdict = judge.verdict(actor, run.shown_step)
    evaluator = Evaluator(sampler, [reward, *second], prompts, answers)
    summary = evaluator.evaluate(actor, verdict.rollout, judge.held_out_reference)
    return {
        "findings": [asdict(finding) for finding in verdict.findings],
        "warnings": [asdict(finding) for finding in verdict.warnings],
        **summary,
        "judge": verdict.reading,
    }
