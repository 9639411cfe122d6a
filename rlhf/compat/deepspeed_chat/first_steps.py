"""Turns the flags of DeepSpeed-Chat's steps 1 and 2 into a config. It imports no torch."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from rlhf.compat.deepspeed_chat.flags import END_OF_TEXT, FLAGS, CommandLine, parse
from rlhf.compat.deepspeed_chat.notes import idle_notes
from rlhf.compat.deepspeed_chat.settings import learner_settings
from rlhf.config import Config, with_overrides
from rlhf.core.errors import InputError

_DIFFERENCES = {
    1: "The loss is on each answer and its end token, and not on the prompt.",
    2: "Pairs are compared at their last token, and junk is ranked below them; reward.junk=false ends that.",
}


def translate_first_step(step: int, argv: Sequence[str], world_size: int) -> tuple[Config, list[str], bool]:
    """As `translate` does for step 3."""
    command, owner = parse(argv, step), "actor" if step == 1 else "reward"
    flags = command.flags
    if not flags.model_name_or_path and not command.overrides_key(f"{owner}.model"):
        raise InputError("--model_name_or_path is required: the model to start from.")
    draft = getattr(with_overrides(_settings(step, command, world_size), command.overrides), owner)
    flags.lora_dim, flags.zero_stage = draft.lora_rank, draft.zero_stage  # an override may have changed them
    config = with_overrides(_settings(step, command, world_size), command.overrides)
    notes = [*idle_notes(command, config, _idle_in_this_run(command)), _DIFFERENCES[step]]
    if flags.lora_dim and not flags.only_optimize_lora:
        notes.append("--lora_dim freezes all the base weights, as --only_optimize_lora does.")
    if "seed" not in command.given and config.seed != FLAGS["seed"]["default"]:
        notes.append(f"Give step 3 --seed {config.seed}: with its default, its rows overlap this step's.")
    return config, notes, flags.resume


def link_export(config: Config) -> None:
    """DeepSpeed-Chat leaves the model in `--output_dir` itself, which is where its users' scripts look."""
    (name,) = config.learners
    for file in Path(config.output_dir).expanduser().glob(f"{name}/*") if config.output_dir else ():
        with suppress(OSError):  # it is there from before a resume, or the file system has no links
            (file.parent.parent / file.name).symlink_to(Path(name, file.name))


def _settings(step: int, command: CommandLine, world_size: int) -> dict[str, Any]:
    flags = command.flags
    learner, own = learner_settings(flags, ""), vars(flags)
    added = {"special_tokens": [own.get("eot_token", END_OF_TEXT)] if flags.add_eot_token else []}
    alone = [{"path": path, "deepspeed_chat_split": "1,0,0"} for path in own.get("sft_only_data_path", ())]
    return {
        "task": "sft" if step == 1 else "reward",
        "output_dir": flags.output_dir or None,
        "seed": flags.seed,
        **({"actor": learner | added} if step == 1 else {"actor": added, "reward": learner}),
        "data": {
            "path": [*flags.data_path, *alone],
            "deepspeed_chat_split": flags.data_split,
            "max_tokens": flags.max_seq_len,
            "chat_template": False,
        },
        "train": {
            "data_passes": None if command.overrides_key("train.steps") else flags.num_train_epochs,
            "batch_size": flags.per_device_train_batch_size * flags.gradient_accumulation_steps * world_size,
            "micro_batch_tokens": flags.per_device_train_batch_size
            * flags.max_seq_len
            * step,  # a pair is two
            "dtype": flags.dtype,
            "schedule": flags.lr_scheduler_type,
            "warmup_steps": flags.num_warmup_steps,
        },
        "eval": {"every": own.get("eval_interval", 0)},
        "log": {
            "tensorboard": flags.enable_tensorboard,
            "tensorboard_dir": Path(
                flags.tensorboard_path, f"ds_tensorboard_logs/step{step}_model_tensorboard"
            ),
        },
    }


def _idle_in_this_run(command: CommandLine) -> Iterator[tuple[str, str]]:
    flags = command.flags
    if flags.lora_dim:
        yield "learning_rate", "with LoRA the rate is --lora_learning_rate"
    else:
        for flag in ("lora_module_name", "lora_learning_rate"):
            yield flag, "it needs --lora_dim above 0"
    if not flags.zero_stage:
        yield "offload", "it needs a ZeRO stage of 1 to 3"
    if not flags.add_eot_token:
        yield "eot_token", "it needs --add_eot_token"
