"""Fine-tuning, a reward model and RL, one after another. Each stage is a run of its own."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path

from rlhf.config import Config, load_config
from rlhf.config.held import Held
from rlhf.config.paths import with_texts_replaced
from rlhf.config.pipeline import Stage
from rlhf.config.stage_configs import stage_configs
from rlhf.core.errors import InputError
from rlhf.data.prompts import check_sources
from rlhf.engine.ranks import Ranks
from rlhf.loop.observer import Observer
from rlhf.loop.result import Result
from rlhf.models import files
from rlhf.models.classifier import empty_classifier
from rlhf.runs.shared_disk import require_shared

_TITLES = {"sft": "fine-tuning", "reward": "the reward model", "rl": "RL"}


def run_first_stages(
    config: Config, folder: Path, ranks: Ranks, observer: Observer, run: Callable[[Config], Result]
) -> Config | Result:
    """RL's config, or the result of the stage that did not get through.

    RL runs in `folder` itself, so that every command for a run works on a pipeline's.
    """
    configs = stage_configs(config, folder.resolve())
    with_texts_replaced(configs["rl"], _refuse_objects)
    for stage, own in configs.items():
        ranks.together(partial(check_sources, own.data, stage))
    if len(configs) > 1:
        otherwise = "run the stages one by one, and copy each model to every node"
        require_shared(
            folder, ranks, "each stage of a pipeline loads the last one's model from there", otherwise
        )
    begun = ranks.on_main(lambda: [stage for stage, own in configs.items() if _stored(own).is_file()])
    if "reward" in configs and not begun:  # refused now, and not after fine-tuning
        files.trust_remote_code.set(config.trust_remote_code)
        ranks.together(lambda: empty_classifier(config.reward.model or config.actor.model))
    for number, (stage, own) in enumerate(configs.items(), 1):
        observer.note(f"Stage {number} of {len(configs)}: {_TITLES[stage]}")
        if stage in begun[:-1]:
            observer.note(ranks.on_main(partial(_finished, own)))
        elif stage != "rl":
            result = run(own)
            if result.exit_code or any(ranks.gather(observer.has_seen_enough)):
                return result
            if not (result.evaluation and result.evaluation["learned"]):
                return _stopped(result, stage, own)
            observer.note(result.message)
    return configs["rl"]


def _refuse_objects(key: str, text: str) -> str:
    """The pipeline's folder, which is RL's, has had its objects written out already."""
    if isinstance(text, Held):
        raise InputError(
            f"pipeline.rl.{key} takes a path, not an object. Save it, or give it at the top level."
        )
    return text


def _stored(config: Config) -> Path:
    return Path(str(config.output_dir), "config.yaml")


def _finished(config: Config) -> str:
    then = load_config(_stored(config))
    changed = [
        f"{name}.{key}"
        for name in ("train", *config.learners)
        for key in getattr(config, name).model_fields_set
        if getattr(getattr(config, name), key) != getattr(getattr(then, name), key)
    ]
    return "It is finished" + (
        f", so the change to {', '.join(sorted(changed))} has no effect." if changed else "."
    )


def _stopped(result: Result, stage: Stage, config: Config) -> Result:
    length = "data_passes" if config.train.data_passes else "steps"
    message = (
        f"The pipeline stops: {_TITLES[stage]} learned nothing. {result.message} Raise "
        f"pipeline.{stage}.train.{length} or the learning rate and go on with --resume. Or start a new "
        "run with more rows, or with a share of 0 in data.shares to leave the stage out."
    )
    return replace(result, status="stopped", message=message, exit_code=3)
