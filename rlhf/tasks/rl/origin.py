"""What a run started from. Its checkpoints mean nothing on anything else."""

from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any

import torch

from rlhf.config import Config
from rlhf.config.defaults import EARLIER_DEFAULTS, fill_in
from rlhf.config.differences import differences
from rlhf.config.yaml_file import read_settings
from rlhf.core.errors import InputError
from rlhf.data.prompts import PromptSet
from rlhf.engine.base import Engine, Learner, Placed
from rlhf.runs.format import COMPUTE_TYPE, DEFAULTS
from rlhf.tasks.rl.parts import Parts

_WEIGHTS = "the weights of"
_UNRECORDED: dict[str, Any] = {
    "algorithm": "ppo",
    "task": "rl",
    "data.whole_rows": False,
    "data.conventions": False,
    "data.deepspeed_chat_formats": False,
    "actor.lora_alpha": None,
    "critic.lora_alpha": None,
    **{f"{owner}.lora_experts": False for owner in ("actor", "critic", "reward")},
    **{f"{owner}.lora_tokens": [] for owner in ("actor", "reward")},
    **{f"{owner}.quantize": None for owner in ("actor", "reward")},
    "reward.junk_yields": False,
    DEFAULTS: EARLIER_DEFAULTS,
}
"""What a run had whose checkpoints are older than these settings."""
_KEPT = ("critic.lora_rank", "data.whole_rows", "data.conventions", "data.deepspeed_chat_formats")


def with_stored_defaults(config: Config, stored: dict[str, Any]) -> Config:
    """Where a default has changed since the run began, it keeps the value that it had."""
    if stored:
        stored, config = _UNRECORDED | stored, config.model_copy()
        fill_in(config, {name: stored[name] for name in _KEPT if name in stored} | stored[DEFAULTS])
    return config


def with_stored_values(config: Config, stored: dict[str, Any], names: Iterable[str]) -> Config:
    """Each of these that the config leaves open is what the run began with."""
    if stored:
        config = config.model_copy()
        fill_in(config, {name: (_UNRECORDED | stored)[name] for name in names})
    return config


def of_defaults(defaults: dict[str, Any], stored: dict[str, Any]) -> dict[str, Any]:
    return {DEFAULTS: (_UNRECORDED | stored)[DEFAULTS] if stored else defaults}


def keep_compute_type(
    engine: Engine, config: Config, stored: dict[str, Any], note: Callable[[str], None]
) -> None:
    """On a CPU `auto` does not move a run to bf16, in which its reference would read differently."""
    chose_bf16 = (
        config.train.dtype == "auto" and engine.device.type == "cpu" and engine.dtype == torch.bfloat16
    )
    if chose_bf16 and stored and stored.get(COMPUTE_TYPE) != str(torch.bfloat16):
        engine.dtype = torch.float32
        note("Changed to fp32, since this run was not in bf16. train.dtype=bf16 overrides that.")


def of_settings(config: Config) -> dict[str, Any]:
    rewards = [
        source.model_dump(
            include={"model", "function", "label", "weight", "text", "append_eos", "max_tokens"}
        )
        for source in config.reward.sources
    ]
    for reward, source in zip(rewards, config.reward.sources, strict=True):
        reward |= {"judge": source.judge.identity} if source.judge else {}
        # A function may move or be mended, and a service may come back at another address.
        reward["function"] = reward["function"] and reward["function"].rpartition(":")[2]
    return {
        "task": config.task,
        "algorithm": config.algorithm,
        **({} if config.has_critic else {"group.size": config.group.size}),
        "seed": config.seed,
        "data.whole_rows": config.data.whole_rows,
        "data.conventions": config.data.conventions,
        "data.deepspeed_chat_formats": config.data.deepspeed_chat_formats,
        "actor.ema": config.actor.ema,
        "actor.quantize": config.actor.quantize,
        "actor.lora_tokens": config.actor.lora_tokens or [],
        "reference.model": config.reference.model,
        "reward": rewards,
        "reward.weight": config.reward.weight,
        "reward.calibrate": config.reward.calibrate,
        **{
            f"{owner}.{key}": settings.model_dump(include={key})[key]
            for owner, settings in config.learners.items()
            for key in ("model", "lora_rank", "lora_alpha", "lora_modules", "lora_experts")
        },
    }


def of_contents(prompts: PromptSet, parts: Parts, learners: dict[str, Learner]) -> dict[str, Any]:
    """The same path may hold other weights by now. Loaded in another type, they cannot be compared."""
    models: dict[str, Placed] = {"actor.model": parts.actor, "reference.model": parts.sampler.reference}
    models |= {f"reward model {number}": model for number, model in enumerate(parts.reward.models, 1)}
    models |= {f"{name}.model": learner for name, learner in learners.items()}  # a critic may copy those
    return {"the prompts (data)": prompts.fingerprint, **of_weights(models)}


def of_weights(models: dict[str, Placed]) -> dict[str, Any]:
    prints = {name: model.module.fingerprint for name, model in models.items()}
    return {f"{_WEIGHTS} {name} (as {found.dtype})": found.crc32 for name, found in prints.items()}


def changed_data(folder: Path, config: Config) -> str:
    """Which data settings are not those in the run's config.yaml, in words."""
    try:
        before = read_settings(folder / "config.yaml")["data"]
    except (InputError, KeyError):
        return ""
    now = config.data.model_dump(include=set(before))
    return _changes({"data": before}, {"data": now})


def refuse_changes(saved: dict[str, Any], now: dict[str, Any], changed_data: str = "") -> None:
    """A name that starts with "the" is of a digest, which would tell the user nothing."""
    saved = saved and _UNRECORDED | saved
    for name, value in now.items():
        if saved.get(name, value) == value or _has_only_moved(name, saved, now):
            continue
        if name.startswith(_WEIGHTS):
            what = f"{name.partition(' (as ')[0]} changed, though its path is the same"
        elif name.startswith("the "):
            what = f"{name} changed, as {changed_data or 'the rows at data.path are not the same'}"
        elif name == "reward" and len(saved[name]) == len(value) == 1:
            what = _changes({name: saved[name][0]}, {name: value[0]})
        else:
            label = "reward.sum" if name == "reward" else name
            what = _changes({label: saved[name]}, {label: value})
        raise InputError(f"Cannot resume: {what}. Put it back, or start a new run in another output_dir.")


def require_models(config: Config, overridden_as: Mapping[str, str] | None = None) -> None:
    """For a run that is opened again. `overridden_as` has the keys that are set under another name."""
    models = {f"{name}.model": settings.model for name, settings in config.learners.items()}
    models["reference.model"] = config.reference.model
    if config.task == "rl":
        models["reward.model"] = config.reward.model
    for key, location in models.items():
        if location:
            require_model(location, (overridden_as or {}).get(key, key))


def require_model(location: str, key: str) -> None:
    if is_gone(location):
        raise InputError(f"The model {location} is not there. If it has moved, add {key}=NEW_PATH.")


def is_gone(location: str) -> bool:
    """A hub id never is."""
    return Path(location).is_absolute() and not Path(location).exists()


def _has_only_moved(name: str, saved: dict[str, Any], now: dict[str, Any]) -> bool:
    """A model is known by its weights, not by its path. Until they are loaded, any path may hold them."""
    if name == "reward":
        then, since = (
            [each | {"model": bool(each["model"])} for each in side[name]] for side in (saved, now)
        )
        owner, is_alike = "reward model", then == since
    else:
        owner, is_alike = name, name.endswith(".model") and bool(saved[name]) == bool(now[name])
    digests = [key for key in now if key.startswith(f"{_WEIGHTS} {owner} ")]
    return is_alike and all(saved.get(key) == now[key] for key in digests)


def _changes(before: dict[str, Any], now: dict[str, Any]) -> str:
    changed = differences([before, now]).items()
    return ", and ".join(f"{key} changed from {old!r} to {new!r}" for key, (old, new) in changed)
