"""Writes that leave either the old thing or the new one, and that explain a full disk."""

import json
import math
import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from safetensors import SafetensorError

from rlhf.core.errors import StorageError, first_line

DRAFT_PREFIX = ".draft-"


@contextmanager
def writing(path: Path) -> Iterator[None]:
    try:
        yield
    except (OSError, SafetensorError) as error:
        cause = getattr(error, "strerror", None) or first_line(error)
        raise StorageError(
            f"Cannot write {path}: {cause}. Any earlier checkpoint is whole. "
            "Free some disk space or fix the path, then go on with --resume."
        ) from error


def draft_of(path: Path) -> Path:
    return path.with_name(DRAFT_PREFIX + path.name)


def write_synced(path: Path, content: bytes) -> None:
    with path.open("wb") as file:
        file.write(content)
        file.flush()
        os.fsync(file.fileno())


def replace_file(path: Path, text: str) -> None:
    with writing(path):
        write_synced(draft_of(path), text.encode())
        draft_of(path).replace(path)


def publish(draft: Path, folder: Path) -> None:
    # safetensors ignores the umask, so a colleague or a server could not read the weights.
    for weights in draft.glob("*.safetensors"):
        with suppress(OSError):  # not every file system has modes
            weights.chmod(draft.stat().st_mode & 0o666)
    old = draft_of(draft)
    shutil.rmtree(old, ignore_errors=True)
    if folder.exists():
        folder.rename(old)
    draft.rename(folder)
    shutil.rmtree(old, ignore_errors=True)


@contextmanager
def replacing_folder(folder: Path) -> Iterator[Path]:
    draft = draft_of(folder)
    shutil.rmtree(draft, ignore_errors=True)
    try:
        with writing(folder):
            draft.mkdir(parents=True)
            yield draft
            publish(draft, folder)
    finally:
        shutil.rmtree(draft, ignore_errors=True)


def is_empty(folder: Path) -> bool:
    """But for what a new file system holds, or a write that was killed."""
    return all(path.name == "lost+found" or path.name.startswith(DRAFT_PREFIX) for path in folder.iterdir())


@contextmanager
def filling_folder(folder: Path) -> Iterator[Path]:
    """A new folder appears whole. An empty one is kept, since it may be a mount point or the user's cwd."""
    folder = folder.resolve()
    whole = draft_of(folder / "contents") if folder.exists() else folder
    with replacing_folder(whole) as draft:
        yield draft
    if whole != folder:
        with writing(folder):
            for path in whole.iterdir():
                path.rename(folder / path.name)
            whole.rmdir()


def strict_json(value: Any, indent: int | None = None) -> str:
    """JSON has no NaN: it is written as null. What else it lacks, such as a date, is written as text."""
    return json.dumps(_finite(value), allow_nan=False, indent=indent, default=str)


def _finite(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _finite(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_finite(item) for item in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value
