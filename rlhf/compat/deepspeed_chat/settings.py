"""Turns DeepSpeed-Chat's step 3 flags into a config. It imports no torch."""

import math
from argparse import Namespace
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from rlhf.compat.deepspeed_chat.flags import END_OF_TEXT, ROLES, CommandLine, parse
from rlhf.compat.deepspeed_chat.notes import notes_on
from rlhf.config import Config, with_overrides
from rlhf.core.errors import InputError


def translate(argv: Sequence[str], world_size: int) -> tuple[Config, list[str], bool]:
    """The config, the lines to show about flags that act differently here, and whether to resume."""
    command = parse(argv)
    _require_models(command)
    draft = with_overrides(_settings(command, world_size), command.overrides)
    for role in ROLES:  # the learning rate and the offload depend on these two, which an override may change
        setattr(command.flags, f"{role}_lora_dim", getattr(draft, role).lora_rank)
        setattr(command.flags, f"{role}_zero_stage", getattr(draft, role).zero_stage)
    config = with_overrides(_settings(command, world_size), command.overrides)
    return config, notes_on(command, config), command.flags.resume


def _require_models(command: CommandLine) -> None:
    if not command.flags.actor_model_name_or_path and not command.overrides_key("actor.model"):
        raise InputError("--actor_model_name_or_path is required: the fine-tuned model of step 1.")
    has_reward = any(command.overrides_key(f"reward.{kind}") for kind in ("model", "function", "url", "sum"))
    if not command.flags.critic_model_name_or_path and not has_reward:
        raise InputError("--critic_model_name_or_path is required: the reward model of step 2.")


def _settings(command: CommandLine, world_size: int) -> dict[str, Any]:
    flags = command.flags
    rollout_per_rank = flags.per_device_generation_batch_size * flags.generation_batches
    update_per_rank = flags.per_device_training_batch_size * flags.gradient_accumulation_steps
    longest_text = flags.max_prompt_seq_len + flags.max_answer_seq_len
    end_tokens = [END_OF_TEXT] if flags.add_eot_token else []
    tensorboard_dir = Path(flags.tensorboard_path, "step3_tensorboard_logs")
    return {
        "output_dir": flags.output_dir or None,
        "seed": flags.seed,
        "actor": learner_settings(flags, "actor_") | {"ema": flags.enable_ema, "special_tokens": end_tokens},
        "critic": learner_settings(flags, "critic_"),
        "reference": {"offload": flags.offload_reference_model},
        "reward": {"model": flags.critic_model_name_or_path or None, "offload": flags.offload_reward_model},
        "data": {
            "path": flags.data_path if len(flags.data_path) > 1 else flags.data_path[0],
            "deepspeed_chat_split": flags.data_split,
            "max_prompt_tokens": flags.max_prompt_seq_len,
            "chat_template": False,  # its prompts already hold the speakers' names
        },
        "pretrain": {
            "path": flags.unsupervised_dataset_name or None,
            "name": flags.unsupervised_dataset_config_name or None,
            "coefficient": flags.unsup_coef,
        },
        "generation": {"max_answer_tokens": flags.max_answer_seq_len, "stop_tokens": end_tokens},
        "train": {
            "data_passes": None if command.overrides_key("train.steps") else flags.num_train_epochs,
            "stop_after": (flags.test_stop_step or None) if flags.enable_test_mode else None,
            "batch_size": rollout_per_rank * world_size,
            "micro_batch_tokens": flags.per_device_training_batch_size * longest_text,
            "dtype": flags.dtype,
            "schedule": flags.lr_scheduler_type,
            "warmup_steps": flags.num_warmup_steps,
        },
        "ppo": {"epochs": flags.ppo_epochs, "minibatches": math.ceil(rollout_per_rank / update_per_rank)},
        "log": {
            "print_answers_every": flags.print_answers_interval if flags.print_answers else 0,
            "tensorboard": flags.enable_tensorboard,
            "tensorboard_dir": tensorboard_dir,
        },
    }


def learner_settings(flags: Namespace, prefix: str) -> dict[str, Any]:
    def flag(name: str) -> Any:
        return getattr(flags, prefix + name)

    return {
        "model": flag("model_name_or_path") or None,
        "learning_rate": flag("lora_learning_rate" if flag("lora_dim") else "learning_rate"),
        "weight_decay": flag("weight_decay"),
        "lora_rank": flag("lora_dim"),
        "lora_modules": flag("lora_module_name"),
        "zero_stage": flag("zero_stage"),
        "gradient_checkpointing": flag("gradient_checkpointing"),
        "offload_optimizer": flags.offload and flag("zero_stage") > 0,
    }
