"""From settings to a supervised task. Whatever can be refused is, before weights are loaded."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

from rlhf.config import Config
from rlhf.config.unused import unused_settings
from rlhf.core.errors import InputError
from rlhf.data.prompts import check_sources
from rlhf.engine.base import Engine
from rlhf.loop.schedule import total_steps
from rlhf.models import files
from rlhf.runs.trackers import check_trackers
from rlhf.tasks.inputs import Inputs, require_disk
from rlhf.tasks.planning import warn_unless_it_fits
from rlhf.tasks.rl.origin import refuse_changes, with_stored_values
from rlhf.tasks.supervised.base import ROWS, USUAL_TOKENS, SupervisedTask
from rlhf.tasks.supervised.fine_tuning import FineTuning
from rlhf.tasks.supervised.preferences import Preferences

_ANSWER_SETTINGS = {"sft": "answer_column", "reward": "chosen_column"}
_ANY_PROMPT = 100_000
"""Whether a row fits is decided with its answer."""


def prepare_supervised(
    config: Config, engine: Engine, folder: Path, stored: dict[str, Any], note: Callable[[str], None]
) -> SupervisedTask[Any]:
    refuse_changes(stored, {"task": config.task})
    (name,) = config.learners
    kept = ["data.conventions", f"{name}.lora_tokens"]
    if config.task == "reward":
        kept.append("reward.junk_yields")
    config = with_stored_values(config, stored, kept)
    task = engine.ranks.together(lambda: read_task(config, engine, note))
    refuse_changes(stored, task.origin_of_settings())
    is_older = stored and "data.conventions" not in stored
    if is_older and task.unlearnable and stored[ROWS] != task.data.fingerprint:
        raise InputError(
            "Cannot resume: an earlier release began this run, and trained on rows that are now left out: "
            f"those {next(iter(task.unlearnable))}. Start a new run in another output_dir."
        )
    inputs = Inputs(task.config, task.tokenizer, task.data)
    engine.ranks.on_main(lambda: require_disk(inputs, folder))
    engine.ranks.on_main(lambda: warn_unless_it_fits(inputs, engine, note))
    task.load()
    return task


def read_task(config: Config, engine: Engine, note: Callable[[str], None]) -> SupervisedTask[Any]:
    """With its data, and no weights yet."""
    kind: type[SupervisedTask[Any]] = FineTuning if config.task == "sft" else Preferences
    files.trust_remote_code.set(config.trust_remote_code)
    check_trackers(config.log)
    check_sources(config.data, kind.stage)
    if unused := unused_settings(config):
        note(f"`rlhf {config.task}` does not use {', '.join(unused)}.")
    (settings,) = config.learners.values()
    location = str(settings.model)
    tokenizer = files.load_tokenizer(location, config.actor.special_tokens)
    context = min(files.context_length(files.read_config(location)) or 10**9, tokenizer.model_max_length)
    task = kind(_with_limits(config, context), tokenizer, engine, note)
    for line in task.data.notes:
        note(line)
    if unread := ", ".join(repr(name[:40]) for name in task.data.unread_columns[:20]):
        note(
            f"The model does not read the data's {unread}. To train on such a column, join it to the prompt "
            f"or the answer, or select it with data.column or data.{_ANSWER_SETTINGS[kind.stage]}."
        )
    if (seen := total_steps(config.train, task.examples) * config.train.batch_size) < task.examples:
        note(f"The steps reach {seen:,} of the {task.examples:,} rows. For all, set train.data_passes=1.")
    return task


def _with_limits(config: Config, context: int) -> Config:
    data = config.data
    limit = data.max_tokens or min(context, USUAL_TOKENS)
    if limit > context or (config.task == "reward" and (config.reward.max_tokens or 0) > context):
        raise InputError(f"The model reads at most {context} tokens. Lower max_tokens to that.")
    limits = {"max_tokens": limit}
    if "max_prompt_tokens" not in data.model_fields_set:
        limits["max_prompt_tokens"] = limit // 2 if data.overlong == "shorten" else _ANY_PROMPT
    evaluation = config.eval.model_copy(update={"reward": None})
    return config.model_copy(update={"data": data.model_copy(update=limits), "eval": evaluation})
