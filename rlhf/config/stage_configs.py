"""From a pipeline's config to one for each of its stages."""

from pathlib import Path
from typing import Any

from pydantic import BaseModel

from rlhf.config.pipeline import STAGES, Stage, shares_of
from rlhf.config.relocation import STAGE_FOLDERS
from rlhf.config.schema import Config
from rlhf.config.unused import REWARD_TRAINING_KEYS, RL_SECTIONS
from rlhf.config.yaml_file import with_overrides
from rlhf.core.errors import InputError

_SHARES = "3,4,3"
_EXPORTS = {"sft": "actor", "reward": "reward"}


def stage_configs(config: Config, folder: Path, trained: bool = True) -> dict[Stage, Config]:
    """A stage with no data is left out. Unless `trained`, each starts from the first models."""
    shares = config.data.shares or config.data.deepspeed_chat_split or _SHARES
    configs, made = {}, dict[str, str]()
    for stage, share in zip(STAGES, shares_of(shares), strict=True):
        has_own_data = config.pipeline.sets(stage, "data", "path")
        if not (share or has_own_data):
            continue
        if stage == "reward" and config.reward.sources and not config.reward.model:
            raise InputError(
                "The pipeline trains a reward model, and `reward` names another reward. To use yours, leave "
                "that stage out, as with data.shares=1,0,1. To only watch it, make it eval.reward."
            )
        own_folder = folder / STAGE_FOLDERS.get(stage, "")
        settings = _merged(_common(config, stage, made), getattr(config.pipeline, stage))
        try:
            configs[stage] = with_overrides(settings | {"task": stage, "output_dir": str(own_folder)})
        except InputError as error:
            raise InputError(f"In the pipeline's stage {stage}: {error}") from None
        if configs[stage].seed != config.seed and not has_own_data:
            raise InputError(
                f"pipeline.{stage}.seed would give that stage the others' prompts, since the seed divides "
                "the data. Set seed at the top level."
            )
        if name := _EXPORTS.get(stage):
            made[name] = str(own_folder / name if trained else configs[stage].learners[name].model)
    return configs


def _common(config: Config, stage: Stage, made: dict[str, str]) -> dict[str, Any]:
    """The top-level settings that concern this stage, with the models that earlier stages have `made`."""
    settings = {"reward": {}} | _given(config)
    settings.pop("pipeline", None)
    for name, location in made.items():
        settings[name] |= {"model": location, "revision": None}
    if not (config.data.deepspeed_chat_split or config.data.shares):
        settings["data"]["shares"] = _SHARES
    if config.pipeline.sets(stage, "data", "path"):
        settings["data"]["shares"] = None
        if config.data.deepspeed_chat_split:  # it stays set, for the speaker cues
            settings["data"]["deepspeed_chat_split"] = ",".join(str(int(each == stage)) for each in STAGES)
    if config.pipeline.sets(stage, "train", "steps"):  # common passes would take their place
        settings.get("train", {}).pop("data_passes", None)
    if stage == "rl":
        reward = {key: value for key, value in settings["reward"].items() if key not in REWARD_TRAINING_KEYS}
        return settings | {"reward": reward}
    settings.get("eval", {}).pop("reward", None)
    unused = (*RL_SECTIONS, *(["reward"] if stage == "sft" else []))
    return {key: value for key, value in settings.items() if key not in unused}


def _given(value: Any) -> Any:
    """Unlike a dump, it keeps a function, and leaves open each default that depends on the stage."""
    if isinstance(value, BaseModel):
        return {key: _given(getattr(value, key)) for key in value.model_fields_set}
    return [_given(item) for item in value] if isinstance(value, list) else value


def _merged(common: Any, own: Any) -> Any:
    if not (isinstance(common, dict) and isinstance(own, dict)):
        return own
    return common | {key: _merged(common.get(key), value) for key, value in own.items()}
