"""The defaults of RL that depend on other settings. A run records its own, and keeps them when resumed."""

from typing import Any

from pydantic import BaseModel

EARLIER_DEFAULTS: dict[str, Any] = {
    "actor.learning_rate": None,
    "train.batch_size": 8,
    "train.warmup_steps": 10,
    "train.schedule": "constant_with_warmup",
    "group.flat_share": 1.0,
}
"""Those of a run that recorded none: one in checkpoint formats 1 to 4."""
_GROUPS_A_STEP = 4


def defaults_for(group_size: int, steps: int) -> dict[str, Any]:
    """`group_size` is 1 under PPO."""
    defaults = EARLIER_DEFAULTS | {"group.flat_share": 0.25}
    if group_size > 1:
        defaults["train.batch_size"] = _GROUPS_A_STEP * group_size
        defaults["train.warmup_steps"] = min(10, max(2, steps // 30))
        defaults["train.schedule"] = "warmup_stable_decay"
    return defaults


def default_rate(bits: int) -> dict[str, Any]:
    """In 16 bits rounding can hide a step, so `auto` has to be asked for."""
    return {"actor.learning_rate": "auto" if bits == 32 else None}


def fill_in(config: BaseModel, defaults: dict[str, Any]) -> None:
    """They stay marked as not set, so that a resumed run or another stage may put its own in their place."""
    for name, value in defaults.items():
        owner, key = name.split(".")
        section = getattr(config, owner)
        if key not in section.model_fields_set or getattr(section, key) is None:
            filled = section.model_copy(update={key: value})
            filled.model_fields_set.discard(key)
            vars(config)[owner] = filled
