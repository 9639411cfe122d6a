"""The functions that load a trained model. Each returns what its command prints under --json."""

from collections.abc import Sequence
from os import PathLike
from pathlib import Path
from typing import Any

from rlhf.api.watching import watched
from rlhf.config.reward import RewardConfig
from rlhf.config.yaml_file import Overrides, by_key
from rlhf.data.prompt import Content
from rlhf.display import tables
from rlhf.tasks.answers import answer
from rlhf.tasks.audit import audit as audit_model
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
    overrides: Overrides = (),
    progress: bool | None = None,
) -> dict[str, Any]:
    """Set a run's actor, or its checkpoint of `step`, against the model that it started from.

    Every prompt of `data` is answered; by default, the run's held-out ones are used. `reward` is a function,
    a loaded model or a section of settings, in place of the run's.
    """
    changes = {} if data is None else {"data.path": data}
    if callable(reward):  # the run's other settings for it still hold
        changes |= {f"reward.{key}": given for key, given in RewardConfig.spelled_out(reward).items()}
    elif reward is not None:
        changes["reward"] = reward
    run, changes = StoredRun(run_dir, step), changes | by_key(overrides)
    return watched(lambda seen: evaluate_run(run, changes, answers, seen), tables.print_evaluation, progress)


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
    model: Any, reference: Any, data: Any, *, overrides: Overrides = (), progress: bool | None = None
) -> dict[str, Any]:
    """Judge any model's answers against those of the model that it started from."""
    return watched(
        lambda seen: audit_model(model, reference, data, overrides, seen), tables.print_audit, progress
    )
