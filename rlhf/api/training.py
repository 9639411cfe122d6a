"""The functions that take a config."""

from collections.abc import Mapping, Sequence
from os import PathLike
from typing import Any

from pydantic import BaseModel

from rlhf.api.watching import watched
from rlhf.config import Config, load_config, with_overrides
from rlhf.config.yaml_file import Overrides, by_key
from rlhf.core.errors import InputError
from rlhf.display import tables
from rlhf.loop.observer import Callback
from rlhf.loop.result import Result
from rlhf.tasks.check import check as check_run
from rlhf.tasks.train import observed_run

Settings = Config | Mapping[str, Any] | str | PathLike[str]


def train(
    config: Settings,
    *,
    resume: bool = False,
    overrides: Overrides = (),
    callbacks: Sequence[Callback] = (),
    progress: bool | None = None,
) -> Result:
    """Train an actor, and return where it is and how the run ended.

    `config` is a Config, a dictionary or a YAML file. Its data may be a Dataset, a data frame or a list of
    rows, and its models may be loaded ones. Each callback gets each step's figures, and ends the run by
    returning True. Progress shows in a terminal or a notebook, and else goes to the `rlhf` logger.

    Raises InputError for anything that the user has to fix.
    """
    settings = _as_config(config, overrides, resume)
    if not isinstance(callbacks, Sequence) or not all(map(callable, callbacks)):
        raise InputError("callbacks is a list of functions, each of which takes a step's figures.")
    return watched(
        lambda observer: observed_run(settings, resume, observer),
        tables.print_result,
        progress,
        callbacks,
        settings.log.print_answers_every,
    )


def sft(config: Settings, *, overrides: Overrides = (), **options: Any) -> Result:
    """Fine-tune `actor.model` on the answers in `data`. It takes what `train` takes."""
    return train(config, overrides={"task": "sft"} | by_key(overrides), **options)


def reward(config: Settings, *, overrides: Overrides = (), **options: Any) -> Result:
    """Train a reward model on the pairs in `data`. It takes what `train` takes."""
    return train(config, overrides={"task": "reward"} | by_key(overrides), **options)


def pipeline(config: Settings, *, overrides: Overrides = (), **options: Any) -> Result:
    """`sft`, `reward` and RL in turn, from pairs. It takes what `train` takes."""
    return train(config, overrides={"task": "pipeline"} | by_key(overrides), **options)


def check(
    config: Settings, *, overrides: Overrides = (), on: str | None = None, progress: bool | None = None
) -> dict[str, Any]:
    """Validate a config, probe its reward with junk, and estimate memory and time.

    With `on`, such as "8x80GB", it only plans the run, for that machine.
    """
    settings = _as_config(config, overrides)
    return watched(lambda observer: check_run(settings, observer, on), tables.print_check, progress)


def _as_config(given: Settings, overrides: Overrides, resume: bool = False) -> Config:
    if isinstance(given, str | PathLike):
        return load_config(given, overrides, resume)
    if isinstance(given, Config) and not overrides:
        return given
    if not isinstance(given, Config | Mapping):
        raise InputError(f"config is a Config, a dictionary or a YAML file, not a {type(given).__name__}.")
    return with_overrides(_copied(given if isinstance(given, Config) else dict(given)), overrides)


def _copied(settings: Any) -> Any:
    """Overrides change sections in place. Data, models and functions are not copied."""
    if isinstance(settings, BaseModel):
        # A section that was left out may have been changed since.
        given = {name: _copied(value) for name, value in settings}
        is_set = settings.model_fields_set.__contains__
        return {
            name: value for name, value in given.items() if is_set(name) or (type(value) is dict and value)
        }
    if type(settings) is dict:
        return {key: _copied(value) for key, value in settings.items()}
    return [_copied(item) for item in settings] if type(settings) is list else settings
