"""The functions that load a trained model. Each returns what its command prints under --json."""

from collections.abc import Sequence
from os import PathLike, fspath
from pathlib import Path
from typing import Any

from rlhf.api.watching import watched
from rlhf.config.reward import RewardConfig
from rlhf.config.yaml_file import Overrides, by_key
from rlhf.data.prompt import Content
from rlhf.display import tables
from rlhf.tasks.answers import answer
from rlhf.tasks.audit import audit as audit_model
from rlhf.tasks.audit_answers import are_saved_answers, audit_answers
from rlhf.tasks.evaluate import evaluate_run
from rlhf.tasks.handover import hand_over
from rlhf.tasks.stored_run import StoredRun

Folder = str | PathLike[str]


def eval(
    run_dir: Folder,
    *,
    step: int | None = None,
    data: Any = None,
    reward: Any = None,
    answers: int = 128,
    samples: int | None = None,
    save: Folder | None = None,
    overrides: Overrides = (),
    progress: bool | None = None,
) -> dict[str, Any]:
    """Set a run's actor, or its checkpoint of `step`, against the model that it started from.

    Every prompt of `data` is answered; by default, the run's held-out ones are used. `reward` is a function,
    a loaded model or a section of settings, in place of the run's. With `samples`, each prompt is answered
    that often, for pass@k. `save` names a .jsonl file for every answer.
    """
    changes = {} if data is None else {"data.path": data}
    if callable(reward):  # the run's other settings for it still hold
        changes |= {f"reward.{key}": given for key, given in RewardConfig.spelled_out(reward).items()}
    elif reward is not None:
        changes["reward"] = reward
    run, changes = StoredRun(run_dir, step), changes | by_key(overrides)
    file = None if save is None else Path(save)
    return watched(
        lambda seen: evaluate_run(run, changes, answers, seen, samples, file),
        tables.print_evaluation,
        progress,
    )


def generate(
    run_dir: Folder,
    prompts: str | Sequence[Content] = (),
    *,
    step: int | None = None,
    overrides: Overrides = (),
    progress: bool | None = None,
) -> dict[str, Any]:
    """The answers from before and after training, under `examples`. A prompt is text or a conversation."""
    run, asked = StoredRun(run_dir, step), [prompts] if isinstance(prompts, str) else list(prompts)
    return watched(lambda seen: answer(run, asked, overrides, seen), tables.print_examples, progress)


def export(
    run_dir: Folder,
    out_dir: Folder,
    *,
    step: int | None = None,
    adapter: bool = False,
    dtype: str = "fp32",
    overrides: Overrides = (),
    progress: bool | None = None,
) -> dict[str, Any]:
    """Write a run's actor, or its checkpoint of `step`, with a model card. `findings` is empty if healthy."""
    run, folder = StoredRun(run_dir, step), Path(out_dir)
    return watched(
        lambda seen: hand_over(run, folder, adapter, dtype, overrides, seen), tables.print_export, progress
    )


def audit(
    model: Any = None,
    reference: Any = None,
    data: Any = None,
    *,
    before: Folder | None = None,
    after: Folder | None = None,
    overrides: Overrides = (),
    progress: bool | None = None,
) -> dict[str, Any]:
    """Judge any model against the one it started from, or files of their answers, `before` and `after`."""
    if are_saved_answers((model, reference, data), (before, after)):
        old, new = fspath(before or ""), fspath(after or "")
        return watched(
            lambda seen: audit_answers(old, new, overrides, seen.note), tables.print_audit, progress
        )
    return watched(
        lambda seen: audit_model(model, reference, data, overrides, seen), tables.print_audit, progress
    )
