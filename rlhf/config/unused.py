"""Settings that belong to another algorithm. They are no error, so that one config serves all three."""

from rlhf.config.schema import Config, CriticConfig, PPOConfig

_FOR_A_CRITIC = {"value_clip", "gamma", "gae_lambda", "whiten"}


def unused_settings(config: Config) -> list[str]:
    """Those that differ from their defaults: a run's own config.yaml spells out every key."""
    if config.has_critic:
        return [f"group.{key}" for key in config.group.model_dump(exclude_defaults=True)]
    usual = {"critic": CriticConfig(lora_rank=config.actor.lora_rank), "ppo": PPOConfig()}
    keys = {"critic": CriticConfig.model_fields, "ppo": sorted(_FOR_A_CRITIC)}
    return [
        f"{name}.{key}"
        for name, section in usual.items()
        for key in keys[name]
        if getattr(getattr(config, name), key) != getattr(section, key)
    ]
