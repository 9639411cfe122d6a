"""Everything that needs no weights, so that a slip costs no large download."""

import math
import shutil
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

from rlhf.config import Config
from rlhf.config.unused import unused_settings
from rlhf.core.errors import InputError
from rlhf.data.prompts import PromptSet, check_sources, load_prompts
from rlhf.loop.schedule import total_steps
from rlhf.models import files
from rlhf.models.memory import GB, estimate_disk
from rlhf.runs.trackers import check_trackers


class Inputs(NamedTuple):
    config: Config
    """With the defaults that depend on the model filled in."""
    tokenizer: Any
    prompts: PromptSet


def read_inputs(config: Config, note: Callable[[str], None]) -> Inputs:
    files.trust_remote_code.set(config.trust_remote_code)
    check_trackers(config.log)
    check_sources(config.data)
    if unused := unused_settings(config):
        note(f"algorithm: {config.algorithm} does not use {', '.join(unused)}.")
    others = [settings.model for settings in (*config.learners.values(), *config.reward.sources)]
    for location in filter(None, others):
        files.read_config(location)
    readers = filter(None, (config.actor.model, config.reference.model))
    context = min(files.context_length(files.read_config(location)) or 10**9 for location in readers)
    tokenizer = files.load_tokenizer(config.actor.model, config.actor.special_tokens)

    data, generation = config.data, config.generation
    if "max_prompt_tokens" not in data.model_fields_set and data.max_prompt_tokens > context // 2:
        data = data.model_copy(update={"max_prompt_tokens": context // 2})
    prompts = load_prompts(data, tokenizer, config.seed)
    for line in prompts.notes:
        note(line)
    room = context - prompts.longest
    if generation.max_answer_tokens > room:
        if "max_answer_tokens" in generation.model_fields_set or room < max(
            1, generation.min_answer_tokens or 0
        ):
            raise InputError(
                f"A prompt of {prompts.longest} tokens and an answer of {generation.max_answer_tokens} "
                f"do not fit in the actor's context of {context}. Lower generation.max_answer_tokens "
                "or data.max_prompt_tokens."
            )
        note(f"Answers are limited to {room} tokens, to fit the actor's context of {context}.")
        generation = generation.model_copy(update={"max_answer_tokens": room})
    return Inputs(config.model_copy(update={"data": data, "generation": generation}), tokenizer, prompts)


def disk_needed(inputs: Inputs) -> float:
    """In GB, at the fullest."""
    config, train = inputs.config, inputs.config.train
    steps = min(
        total_steps(train, len(inputs.prompts.train) * config.answers_per_prompt), train.stop_after or 10**18
    )
    evaluations = (steps - 1) // config.eval.every if config.eval.every and config.eval.answers else 0
    saves: float = max(math.ceil(steps / config.checkpoint.every), evaluations + 1)
    saves += 1 / 3  # step 0 is weights alone
    kept = min(saves, config.checkpoint.keep + 3)  # the last healthy, the best, and one being written
    checkpoint, exports, best, snapshot = estimate_disk(config)
    # The best weights and the present ones; with the guards, the starting and the latest sound ones too.
    snapshots = (4 if config.guards.enabled else 2) * snapshot
    checkpoint += snapshots / 2  # at worst, the best and the latest are not the present weights
    return kept * checkpoint + snapshots + exports + best * bool(evaluations)


def require_disk(inputs: Inputs, folder: Path) -> None:
    """Refuse a run whose checkpoints and exports will not fit. What a resumed one holds gets replaced."""
    folder = folder.absolute()
    needed = disk_needed(inputs) - sum(path.stat().st_size for path in folder.rglob("*.safetensors")) / GB
    free = shutil.disk_usage(next(path for path in (folder, *folder.parents) if path.exists())).free / GB
    if needed > free:
        raise InputError(
            f"Checkpoints, snapshots and exports need {needed:.1f} GB, and "
            f"{folder} has {free:.1f} GB free. Choose an output_dir on a larger disk, lower checkpoint.keep, "
            "or set actor.lora_rank."
        )
