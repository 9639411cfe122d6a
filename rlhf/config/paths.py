"""Makes a config's local paths absolute, so that a run's config works from any folder."""

from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

from pydantic import BaseModel

Settings = TypeVar("Settings")
_LOCATIONS = ("model", "path", "held_out_path", "tensorboard_dir")


def anchored(settings: Settings, folders: list[Path]) -> Settings:
    """A copy in which each path that exists under one of `folders` is absolute. Hub ids stay as they are."""

    def anchor(name: str, location: str) -> str:
        return location if name == "tensorboard_dir" else _absolute(location, folders)

    return with_locations_replaced(settings, anchor)


def with_locations_replaced(settings: Settings, replace: Callable[[str, str], str]) -> Settings:
    """A copy. `replace` gets the last part of the key of each path or hub id, and its value."""

    def replaced(key: str, text: str) -> str:
        if "judge" in key.split("."):  # its model is a name on a server
            return text
        name = next((part for part in reversed(key.split(".")) if not part.isdigit()), "")
        if name in _LOCATIONS:
            return replace(name, text)
        if name == "function" and ".py:" in text:
            file, _, function = text.rpartition(":")
            return f"{replace(name, file)}:{function}"
        return text

    return with_texts_replaced(settings, replaced)


def with_texts_replaced(settings: Settings, replace: Callable[[str, str], str]) -> Settings:
    """A copy. `replace` gets the `key.path` and the value of each setting that has been set to a text."""

    def replaced(key: str, value: Any) -> Any:
        if isinstance(value, BaseModel):
            given = [name for name in type(value).model_fields if name in value.model_fields_set]
            changes = {name: replaced(f"{key}.{name}".lstrip("."), getattr(value, name)) for name in given}
            return value.model_copy(update=changes)
        if isinstance(value, dict):  # such as a pipeline's settings for one stage
            return {name: replaced(f"{key}.{name}", item) for name, item in value.items()}
        if isinstance(value, list):
            return [replaced(f"{key}.{place}", item) for place, item in enumerate(value)]
        return replace(key, value) if isinstance(value, str) else value

    return replaced("", settings)


def _absolute(location: str, folders: list[Path]) -> str:
    paths = (folder / Path(location).expanduser() for folder in folders)
    return next((str(path.resolve()) for path in paths if path.exists()), location)
