"""The command line of each of DeepSpeed-Chat's steps, with our overrides beside it."""

import argparse
import difflib
import math
import os
import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NoReturn, get_args

from rlhf.config.schema import Schedule
from rlhf.core.errors import InputError

END_OF_TEXT = "<|endoftext|>"
ROLES = ("actor", "critic")
_OVERRIDE = re.compile(r"\w+(\.\w+)*=")


@dataclass(frozen=True)
class CommandLine:
    flags: argparse.Namespace
    """Every flag, with its default where it was not given."""
    given: frozenset[str]
    overrides: list[str]

    def overrides_key(self, key: str) -> bool:
        return any(override.startswith(f"{key}=") for override in self.overrides)


def _number(kind: type, minimum: int, default: float | None) -> dict[str, Any]:
    def convert(text: str) -> Any:
        try:
            if minimum <= kind(text) < math.inf:
                return kind(text)
        except ValueError:
            pass
        wanted = "a whole number" if kind is int else "a number"
        raise argparse.ArgumentTypeError(f"needs {wanted} of at least {minimum}, not '{text}'")

    return {"type": convert, "default": default}


_SWITCH: dict[str, Any] = {"action": "store_true", "default": False}
_FLAGS_OF_EACH_ROLE: dict[str, dict[str, Any]] = {
    "model_name_or_path": {},
    "dropout": _number(float, 0, None),
    "weight_decay": _number(float, 0, 0.0),
    "zero_stage": {"type": int, "choices": range(4), "default": 0},
    "gradient_checkpointing": _SWITCH,
    "lora_dim": _number(int, 0, 0),
    "lora_module_name": {"default": "decoder.layers."},
    "lora_learning_rate": _number(float, 0, 5e-4),
}
FLAGS: dict[str, dict[str, Any]] = {
    "data_path": {"nargs": "+", "default": ["Dahoas/rm-static"]},
    "data_split": {"default": "2,4,4"},
    "data_output_path": {},
    "preprocessing_num_workers": {"type": int},
    "max_prompt_seq_len": _number(int, 1, 256),
    "max_answer_seq_len": _number(int, 1, 256),
    "add_eot_token": _SWITCH,
    "unsupervised_dataset_name": {},
    "unsupervised_dataset_config_name": {},
    "unsup_coef": _number(float, 0, 27.8),
    **{f"{role}_{name}": options for role in ROLES for name, options in _FLAGS_OF_EACH_ROLE.items()},
    "num_padding_at_beginning": {"type": int, "default": 1},
    "dtype": {"choices": ("fp16", "bf16"), "default": "fp16"},
    "compute_fp32_loss": _SWITCH,
    "per_device_generation_batch_size": _number(int, 1, 16),
    "per_device_training_batch_size": _number(int, 1, 16),
    "generation_batches": _number(int, 1, 1),
    "ppo_epochs": _number(int, 1, 1),
    "gradient_accumulation_steps": _number(int, 1, 1),
    "num_train_epochs": _number(int, 1, 1),
    "actor_learning_rate": _number(float, 0, 9.65e-6),
    "critic_learning_rate": _number(float, 0, 5e-6),
    "num_warmup_steps": _number(int, 0, 100),
    "lr_scheduler_type": {"choices": get_args(Schedule), "default": "cosine"},
    "align_overflow": _SWITCH,
    "offload": _SWITCH,
    "offload_reference_model": _SWITCH,
    "offload_reward_model": _SWITCH,
    "only_optimize_lora": _SWITCH,
    "enable_mixed_precision_lora": _SWITCH,
    "enable_hybrid_engine": _SWITCH,
    "unpin_actor_parameters": _SWITCH,
    "release_inference_cache": _SWITCH,
    "inference_tp_size": {"type": int, "default": 1},
    "tp_gather_partition_size": {"type": int, "default": 8},
    "output_dir": {},
    "enable_ema": _SWITCH,
    "enable_tensorboard": _SWITCH,
    "tensorboard_path": {"default": "step3_tensorboard"},
    "print_answers": _SWITCH,
    "print_answers_interval": _number(int, 1, 1),
    "seed": _number(int, 0, 0),
    "local_rank": {"type": int},
    "enable_test_mode": _SWITCH,
    "test_stop_step": _number(int, 0, 0),
    "deepspeed": _SWITCH,
    "deepspeed_config": {},
    "deepscale": _SWITCH,
    "deepscale_config": {},
    "resume": _SWITCH,
}
_FLAGS_OF_EVERY_STEP = (
    *(
        "data_path",
        "data_split",
        "data_output_path",
        "add_eot_token",
        "dtype",
        "compute_fp32_loss",
        "offload",
    ),
    *("gradient_accumulation_steps", "num_train_epochs", "lr_scheduler_type", "only_optimize_lora"),
    *("output_dir", "enable_tensorboard", "local_rank", "resume"),
    *("deepspeed", "deepspeed_config", "deepscale", "deepscale_config"),
)
_FLAGS_OF_BOTH_FIRST_STEPS: dict[str, dict[str, Any]] = {
    **{name: FLAGS[name] for name in _FLAGS_OF_EVERY_STEP},
    **_FLAGS_OF_EACH_ROLE,
    "per_device_train_batch_size": _number(int, 1, 16),
    "per_device_eval_batch_size": _number(int, 1, 16),
    "max_seq_len": _number(int, 4, 512),
    "num_warmup_steps": _number(int, 0, 0),
    "disable_dropout": _SWITCH,
    "seed": _number(int, 0, 1234),
}
STEP_FLAGS: dict[int, dict[str, dict[str, Any]]] = {
    1: {
        **_FLAGS_OF_BOTH_FIRST_STEPS,
        "learning_rate": _number(float, 0, 1e-3),
        "sft_only_data_path": {"nargs": "*", "default": []},
        "eot_token": {"default": END_OF_TEXT},
        "print_loss": _SWITCH,
        "tensorboard_path": {"default": "step1_tensorboard"},
    },
    2: {
        **_FLAGS_OF_BOTH_FIRST_STEPS,
        "learning_rate": _number(float, 0, 5e-5),
        "num_padding_at_beginning": FLAGS["num_padding_at_beginning"],
        "eval_interval": _number(int, 0, 0),
        "eval_iters": _number(int, 0, 100),
        "tensorboard_path": {"default": "step2_tensorboard"},
    },
    3: FLAGS,
}


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise InputError(f"Bad flags: {message}.")


def parse(argv: Sequence[str], step: int = 3) -> CommandLine:
    known, script = STEP_FLAGS[step], "main" if step == 3 else f"step{step}"
    parser = _Parser(
        usage=f"deepspeed launch/{script}.py [--flag ...] [key.path=value ...] [--resume]",
        description=f"Train with DeepSpeed-Chat's step {step} flags. See docs/deepspeed-chat.md.",
    )
    for name, options in known.items():
        # Defaults are filled in afterwards, to tell which flags the user wrote.
        without_default: dict[str, Any] = options | {"default": argparse.SUPPRESS}
        parser.add_argument(f"--{name}", **without_default)
    flag_words: list[str] = []
    overrides: list[str] = []
    for previous, word in zip(["", *argv], argv, strict=False):
        (overrides if _is_override(word, previous, known) else flag_words).append(word)
    given, unknown = parser.parse_known_args(flag_words)
    if unknown and unknown[0].startswith("-"):
        flag = unknown[0].partition("=")[0]
        (nearest,) = difflib.get_close_matches(flag.lstrip("-"), known, n=1, cutoff=0)
        parser.error(f"{flag} is unknown; the nearest is --{nearest}")
    if unknown:
        parser.error(f"'{unknown[0]}' is neither a flag's value nor a key.path=value override")
    defaults = {name: options.get("default") for name, options in known.items()}
    return CommandLine(argparse.Namespace(**(defaults | vars(given))), frozenset(vars(given)), overrides)


def _is_override(word: str, previous: str, known: dict[str, dict[str, Any]]) -> bool:
    """`lr=3e-5/actor` is a path, not an override, when a flag is waiting for a value or when it exists."""
    if not _OVERRIDE.match(word) or os.path.exists(word):  # noqa: PTH110 (Path.exists raises on long text)
        return False
    if not previous.startswith("--") or "=" in previous:
        return True
    return any(options is _SWITCH and name.startswith(previous[2:]) for name, options in known.items())
