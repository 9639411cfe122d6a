"""Settings that belong to another algorithm or stage. They are no error, so that one config serves all."""

from rlhf.config.reward import RewardConfig
from rlhf.config.schema import Config, CriticConfig, PPOConfig, TrainableReward

RL_SECTIONS = (
    "algorithm",
    "critic",
    "reference",
    "pretrain",
    "goal",
    "generation",
    "vllm",
    "ppo",
    "group",
    "kl",
)
REWARD_TRAINING_KEYS = TrainableReward.model_fields.keys() - RewardConfig.model_fields.keys()
_FOR_A_CRITIC = {"value_clip", "gamma", "gae_lambda", "whiten"}


def unused_settings(config: Config) -> list[str]:
    """Those that differ from their defaults: a run's own config.yaml spells out every key."""
    changed = config.model_dump(exclude_defaults=True)
    if config.task == "rl":
        trained = [f"reward.{key}" for key in changed["reward"] if key in REWARD_TRAINING_KEYS]
        unserved = ["vllm"] if changed.get("vllm") and config.generation.engine != "vllm" else []
        return _of_other_algorithms(config) + trained + unserved
    if changed.get("critic") == {"lora_rank": config.actor.lora_rank}:
        del changed["critic"]
    sections = [*RL_SECTIONS, "pipeline", *(["reward"] if config.task == "sft" else [])]
    return [name for name in sections if changed.get(name)] + ["eval.reward"] * bool(config.eval.reward)


def _of_other_algorithms(config: Config) -> list[str]:
    if config.has_critic:
        # A run from before `flat_share` is given its own value of it.
        changed = config.group.model_dump(exclude_defaults=True, exclude={"flat_share"})
        return [f"group.{key}" for key in changed]
    usual = {"critic": CriticConfig(lora_rank=config.actor.lora_rank), "ppo": PPOConfig()}
    keys = {"critic": CriticConfig.model_fields, "ppo": sorted(_FOR_A_CRITIC)}
    return [
        f"{name}.{key}"
        for name, section in usual.items()
        for key in keys[name]
        if getattr(getattr(config, name), key) != getattr(section, key)
    ]
