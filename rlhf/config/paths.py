"""Makes a config's local paths absolute, so that a run's config works from any folder."""

from pathlib import Path
from typing import Any, TypeVar

from pydantic import BaseModel

Settings = TypeVar("Settings", bound=BaseModel)


def anchored(settings: Settings, folders: list[Path]) -> Settings:
    """A copy in which each path that exists under one of `folders` is absolute. Hub ids stay as they are."""
    return settings.model_copy(
        update={key: _anchor(key, getattr(settings, key), folders) for key in settings.model_fields_set}
    )


def _anchor(key: str, value: Any, folders: list[Path]) -> Any:
    if isinstance(value, BaseModel):
        return anchored(value, folders)
    if isinstance(value, list):
        return [_anchor(key, item, folders) for item in value]
    if isinstance(value, str) and key in ("model", "path"):
        return _absolute(value, folders)
    if isinstance(value, str) and key == "function" and ".py:" in value:
        file, _, name = value.rpartition(":")
        return f"{_absolute(file, folders)}:{name}"
    return value


def _absolute(location: str, folders: list[Path]) -> str:
    paths = (folder / Path(location).expanduser() for folder in folders)
    return next((str(path.resolve()) for path in paths if path.exists()), location)
