"""One line for each DeepSpeed-Chat flag that has no effect here, or a different one."""

from collections.abc import Iterator

from rlhf.compat.deepspeed_chat.flags import ROLES, CommandLine
from rlhf.config import Config

_NO_HYBRID_ENGINE = "answers are sampled from the training model itself, with no hybrid engine"
_NO_DROPOUT = "dropout is always off, so that training sees the probabilities that were sampled"
_NO_SWITCH_NEEDED = "DeepSpeed is used whenever its launcher starts the run"
_NO_CONFIG_FILE = "DeepSpeed's settings are built from the other flags"
_NEVER_NEEDED = {
    "data_output_path": "no tokenized copy of the data is written",
    "preprocessing_num_workers": "prompts are tokenized in the training process",
    "num_padding_at_beginning": "scores are read by each text's length, not by looking for padding",
    "actor_dropout": _NO_DROPOUT,
    "critic_dropout": _NO_DROPOUT,
    "dropout": "dropout is always off",
    "disable_dropout": "dropout is always off",
    "per_device_eval_batch_size": "an evaluation's passes are as large as training's",
    "eval_iters": "an evaluation reads all held-out rows, which are at most 1,000",
    "print_loss": "each step's loss is always shown",
    "compute_fp32_loss": "losses are always fp32",
    "align_overflow": "an update that overflows is always skipped on every rank, and logged",
    "only_optimize_lora": "with LoRA, the base weights are always frozen",
    "enable_mixed_precision_lora": "frozen weights are not quantized",
    "enable_hybrid_engine": _NO_HYBRID_ENGINE,
    "unpin_actor_parameters": _NO_HYBRID_ENGINE,
    "release_inference_cache": _NO_HYBRID_ENGINE,
    "inference_tp_size": _NO_HYBRID_ENGINE,
    "tp_gather_partition_size": _NO_HYBRID_ENGINE,
    "local_rank": "the rank is read from the launcher's environment",
    "deepspeed": _NO_SWITCH_NEEDED,
    "deepscale": _NO_SWITCH_NEEDED,
    "deepspeed_config": _NO_CONFIG_FILE,
    "deepscale_config": _NO_CONFIG_FILE,
}


def notes_on(command: CommandLine, config: Config) -> list[str]:
    return [*idle_notes(command, config, _idle_in_this_run(command, config)), *_differences(command, config)]


def idle_notes(command: CommandLine, config: Config, in_this_step: Iterator[tuple[str, str]]) -> list[str]:
    idle = _NEVER_NEEDED | dict(in_this_step)
    if not config.log.tensorboard:
        idle["tensorboard_path"] = "it needs --enable_tensorboard"
    if not config.train.data_passes:
        idle["num_train_epochs"] = "train.steps sets the length of the run"
    return [f"--{flag} has no effect: {reason}." for flag, reason in idle.items() if flag in command.given]


def _idle_in_this_run(command: CommandLine, config: Config) -> Iterator[tuple[str, str]]:
    if not config.pretrain.path:
        for flag in ("unsupervised_dataset_config_name", "unsup_coef"):
            yield flag, "it needs --unsupervised_dataset_name"
    for role in ROLES:
        if getattr(config, role).lora_rank:
            yield f"{role}_learning_rate", f"with LoRA the rate is --{role}_lora_learning_rate"
        else:
            for flag in (f"{role}_lora_module_name", f"{role}_lora_learning_rate"):
                yield flag, f"it needs --{role}_lora_dim above 0"
    if not config.actor.zero_stage and not config.critic.zero_stage:
        yield "offload", "it needs a ZeRO stage of 1 to 3"
    if not command.flags.print_answers:
        yield "print_answers_interval", "it needs --print_answers"
    if not command.flags.enable_test_mode:
        yield "test_stop_step", "it needs --enable_test_mode"
    if not command.flags.test_stop_step:
        yield "enable_test_mode", "it needs --test_stop_step above 0"


def _differences(command: CommandLine, config: Config) -> Iterator[str]:
    flags = command.flags
    for role in ROLES:
        if getattr(config, role).lora_rank and not flags.only_optimize_lora:
            yield f"--{role}_lora_dim freezes all the {role}'s base weights, as --only_optimize_lora does."
    if flags.offload and bool(config.actor.zero_stage) != bool(config.critic.zero_stage):
        left_out = "critic" if config.actor.zero_stage else "actor"
        yield f"--offload leaves out the {left_out}: its ZeRO stage is 0."

    rollout = flags.per_device_generation_batch_size * flags.generation_batches
    update = flags.per_device_training_batch_size * flags.gradient_accumulation_steps
    if rollout % update and not any(map(command.overrides_key, ("train.batch_size", "ppo.minibatches"))):
        asked = f"--per_device_training_batch_size × --gradient_accumulation_steps is {update} answers a rank"
        if update > rollout:
            yield f"{asked}, more than a rollout's {rollout}: gradients never carry over to the next rollout."
        else:
            parts = config.ppo.minibatches
            yield f"{asked}, which does not divide a rollout's {rollout}: it is cut into {parts} minibatches."

    updates = config.ppo.epochs * config.ppo.minibatches
    if updates > 1 and config.train.warmup_steps and "num_warmup_steps" in command.given:
        yield f"--num_warmup_steps counts rollouts, each of which makes {updates} updates."
