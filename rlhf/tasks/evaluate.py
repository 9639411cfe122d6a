"""Evaluates what a run exported, or one of its checkpoints."""

from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

from rlhf.config import Config
from rlhf.config.yaml_file import Overrides, by_key
from rlhf.core.errors import InputError
from rlhf.judge.evaluation import Evaluated, Evaluator
from rlhf.judge.figures import best_of, records
from rlhf.judge.judge import Judge
from rlhf.loop.observer import Observer
from rlhf.reports.log import number
from rlhf.reports.verdict import verdict_of
from rlhf.runs.from_memory import on_disk_for_now
from rlhf.runs.storage import replace_file, strict_json
from rlhf.tasks.rl.parts import load_parts
from rlhf.tasks.stored_run import StoredRun, whole_of


class _Asked(NamedTuple):
    answers: int
    samples: int | None
    is_greedy: bool
    is_whole: bool
    """Every prompt of the data is to be answered."""


def evaluate_run(
    run: StoredRun,
    overrides: Overrides,
    answers: int,
    observer: Observer,
    samples: int | None = None,
    save: Path | None = None,
) -> dict[str, Any]:
    """Data that the overrides name is used whole, unless they also give a share to hold out."""
    changes = by_key(overrides)
    # The judge goes on reading sampled answers beside greedy ones, so its verdict stays the run's.
    is_greedy = number(changes.get("generation.temperature")) == 0
    if is_greedy:
        del changes["generation.temperature"]
    _check_options(samples, is_greedy, save)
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
        evaluation, paired = _evaluate(run, readable, _Asked(answers, samples, is_greedy, is_whole), observer)
    if save:
        replace_file(save, "".join(strict_json(record) + "\n" for record in records(paired)))
        observer.note(f"Saved {2 * len(paired.prompts):,} answers in {save}")
    return evaluation | {"data": config.data.model_dump()["path"] if is_whole else None}


def _check_options(samples: int | None, is_greedy: bool, save: Path | None) -> None:
    if samples is not None and samples < 1:
        raise InputError(f"samples is the number of answers to each prompt, so 1 or more, not {samples}.")
    if is_greedy and (samples or 1) > 1:
        raise InputError("At generation.temperature=0 a prompt has one answer. Leave that or --samples out.")
    if save and (save.suffix != ".jsonl" or not save.parent.is_dir() or save.is_dir()):
        raise InputError(f"Cannot save the answers as {save}. Name a .jsonl file, in a folder that exists.")


def _evaluate(run: StoredRun, config: Config, asked: _Asked, observer: Observer) -> Evaluated:
    inputs, engine = run.start(config, observer.note)
    prompts, answers = inputs.prompts, asked.answers
    if asked.is_whole:
        prompts, answers = replace(prompts, held_out=prompts.train), max(answers, len(prompts.train))
    actor, sampler, reward, second = load_parts(inputs, engine, observer.note, trainable=run.needs_restoring)
    run.restore(actor)
    exported = run.path / "actor" if run.needs_restoring else config.actor.model
    model = f"step {run.step}" if run.has_checkpoint_to_load else exported
    samples = 1 if asked.is_greedy else asked.samples
    count = min(answers, len(prompts.held_out or prompts.train))
    observer.note(
        f"Setting {model} against {config.reference.model}: {count * samples if samples else answers:,} "
        f"answers to {count:,} prompts"
    )
    reward.seed(0)
    judge = Judge(inputs.config, sampler, prompts.train, prompts.held_out)
    verdict = judge.verdict(actor, run.shown_step)
    evaluator = Evaluator(sampler, [reward, *second], prompts, answers, samples, asked.is_greedy)
    report, paired = evaluator.evaluate(actor, verdict.rollout, judge.held_out_reference)
    if asked.samples:
        for name, side in zip(("reference", "actor"), paired.sides, strict=True):
            parts = {part: side.scores.sources[part] for part in report["pass_or_fail"]}
            report[name]["best_of"] = best_of(paired, side.scores.total, asked.samples)
            report[name]["pass_at"] = {
                part: best_of(paired, own, asked.samples) for part, own in parts.items()
            }
    habits, hacks = evaluator.habits(paired, config.goal, run.shown_step, observer.note)
    verdict = replace(verdict, warnings=verdict.warnings + hacks)
    outcome = verdict.as_json() | report | {"habits": habits, "judge": verdict.reading}
    return Evaluated(outcome | {"verdict": verdict_of(outcome)}, paired)
