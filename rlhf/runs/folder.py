"""A run's folder and its logs. Only the main rank calls any of this."""

import itertools
import json
import os
import platform
import shutil
import time
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from rlhf.config.relocation import STAGE_FOLDERS
from rlhf.config.yaml_file import relocation_of
from rlhf.core.errors import InputError
from rlhf.core.launcher import attempts
from rlhf.runs.pulse import clear_pulse
from rlhf.runs.storage import draft_of, replace_file, strict_json, writing

LOGS = ("metrics", "events", "samples")
FROM_MEMORY = "from_memory"
PROGRESS = ".progress.json"
_ATTEMPTS = ".attempts.json"
_EARLIER_RESULT = ".earlier-result.json"
_EXPORTS = ("actor", "adapter", "actor_ema", "actor_best", "critic")
_RUN_CONTENTS = (*_EXPORTS, "checkpoints", "config.yaml", "reference.json", "result.json", "report.html")


def _path_of(output_dir: str | None, resume: bool) -> Path:
    if output_dir is None:
        if resume and (begun := _restarted(None)):
            return begun
        if resume:
            raise InputError("--resume needs the run's folder: add output_dir=RUN_DIR.")
        stamp = time.strftime("%Y%m%d-%H%M%S")
        stamps = itertools.chain([stamp], (f"{stamp}-{number}" for number in itertools.count(2)))
        return next(path for name in stamps if not (path := Path("runs", name)).exists())
    path = Path(output_dir).expanduser()
    try:
        if path.exists() and not path.is_dir():
            raise InputError(f"output_dir {path} is a file. Choose a folder.")
        _contents(path)
    except OSError as error:
        raise InputError(f"Cannot use output_dir {path}: {error.strerror}. Choose another.") from None
    return path


def is_restart(output_dir: str | None) -> bool:
    """Whether an earlier attempt of this very job began the run. Anyone else's is not resumed unasked."""
    return _restarted(output_dir) is not None


def _restarted(output_dir: str | None) -> Path | None:
    if not (now := attempts()):
        return None
    for path in [Path(output_dir).expanduser()] if output_dir else sorted(Path("runs").glob("*")):
        then = read_result(path / _ATTEMPTS)
        if any(then.get(job, attempt) != attempt for job, attempt in now.items()):
            return path
    return None


def _contents(path: Path) -> list[str]:
    names = (*_RUN_CONTENTS, *(f"{log}.jsonl" for log in LOGS))
    return [name for name in names if (path / name).exists()]


def _stages(path: Path) -> list[str]:
    """Those of a pipeline that have begun."""
    return [name for name in STAGE_FOLDERS.values() if _contents(path / name)]


def choose_folder(output_dir: str | None, resume: bool, exports: Iterable[str] = ()) -> Path:
    """Checks that the folder may be used, without creating anything. `exports` are what the run writes."""
    path = _path_of(output_dir, resume)
    held = _contents(path) or [name for name in exports if (path / name).exists()]
    if not resume and (earlier := held or _stages(path)):
        raise InputError(
            f"{path} holds an earlier run ({', '.join(earlier[:3])}), which is never overwritten. "
            "Choose another output_dir, or go on with --resume."
        )
    if held and not any(path.glob("checkpoints/step-*")) and not _stopped_before_step_one(path):
        raise InputError(f"{path} holds {held[0]} but no checkpoint to resume. Choose another output_dir.")
    _refuse_shared_checkpoints(path)
    return path


def _refuse_shared_checkpoints(path: Path) -> None:
    """A link to another disk is copied as a link, so the copy would prune the original's checkpoints."""
    if not (own := path / "checkpoints").is_symlink():
        return
    original = relocation_of(path).old
    if original.resolve() != path.resolve() and (original / "checkpoints").resolve() == own.resolve():
        raise InputError(
            f"{own} is a link to the checkpoints of {original}, which this run would change. "
            "Replace the link with a copy of them, or copy the run with `cp -rL`."
        )


def _stopped_before_step_one(path: Path) -> bool:
    """Such a run has nothing to lose by starting again."""
    metrics = path / "metrics.jsonl"
    return metrics.exists() and not metrics.stat().st_size and not any((path / n).exists() for n in _EXPORTS)


@contextmanager
def claiming(output_dir: str | None, resume: bool, exports: Iterable[str]) -> Iterator[Path]:
    """Locks the folder, and only then looks at it, so that what is seen stays true until the run ends.

    A run that is refused before it has begun leaves nothing behind.
    """
    path = _path_of(output_dir, resume)
    lock = FileLock(path / ".lock", timeout=0)
    with writing(path):
        created = [folder for folder in (path, *path.parents) if not folder.exists()]
        path.mkdir(parents=True, exist_ok=True)
        try:
            lock.acquire()
        except Timeout:
            raise InputError(
                f"Another run is writing to {path}. Stop it, or choose another folder."
            ) from None
    try:
        choose_folder(str(path), resume, exports)
        clear_pulse(path)
        if attempts():
            replace_file(path / _ATTEMPTS, json.dumps(attempts()))
        yield path
    finally:
        with suppress(OSError):
            if not _contents(path) and not _stages(path):
                shutil.rmtree(path / FROM_MEMORY, ignore_errors=True)
                (path / _ATTEMPTS).unlink(missing_ok=True)
                clear_pulse(path)
                Path(lock.lock_file).unlink()
                for folder in created:
                    folder.rmdir()
        lock.release()


def read_result(path: Path) -> dict[str, Any]:
    """Empty if the file is missing or damaged."""
    try:
        return dict(json.loads(path.read_bytes()))
    except (OSError, ValueError, TypeError):
        return {}


def _vouches(path: Path) -> dict[str, Any] | None:
    result = read_result(path)
    is_healthy = result.get("status") in ("completed", "stopped") and result.get("exported_step") is not None
    return result if is_healthy else None


def _unshare(path: Path) -> None:
    """A folder that was copied by links shares its files with the original, and a log is written in place."""
    if path.exists() and (path.is_symlink() or path.stat().st_nlink > 1):
        Path(shutil.copyfile(path, draft_of(path))).replace(path)


class RunFolder:
    def __init__(self, path: Path) -> None:
        self.path = path
        with writing(path):
            path.mkdir(parents=True, exist_ok=True)

    def rewind(self, log_sizes: dict[str, int]) -> None:
        """Cut the logs back to where a checkpoint saw them. The steps after it are about to be repeated."""
        with writing(self.path):
            if _vouches(self.path / "result.json"):
                (self.path / "result.json").replace(self.path / _EARLIER_RESULT)
            (self.path / "result.json").unlink(missing_ok=True)
            (self.path / "report.html").unlink(missing_ok=True)
            for log in LOGS:
                _unshare(self._log(log))
                with self._log(log).open("ab") as file:
                    file.truncate(min(file.tell(), log_sizes.get(log, 0)))

    def healthy_result(self) -> dict[str, Any] | None:
        """The result of the last ending, before a resume, that exported a healthy model."""
        return _vouches(self.path / _EARLIER_RESULT)

    def log_sizes(self) -> dict[str, int]:
        sizes = {}
        for log in LOGS:
            with writing(self._log(log)), self._log(log).open("ab") as file:
                os.fsync(file.fileno())
                sizes[log] = file.tell()
        return sizes

    def append(self, log: str, rows: Iterable[dict[str, Any]]) -> None:
        with writing(self._log(log)), self._log(log).open("a", encoding="utf-8") as file:
            file.writelines(strict_json(row) + "\n" for row in rows)

    def write_json(self, name: str, content: dict[str, Any]) -> None:
        replace_file(self.path / name, strict_json(content, indent=2) + "\n")

    def remove(self, name: str) -> None:
        shutil.rmtree(self.path / name, ignore_errors=True)

    def write_progress(self, total_steps: int, seconds_left: float) -> None:
        """For a report on a live run. It is worth no wait for the disk."""
        progress = {"steps": total_steps, "ends_at": time.time() + seconds_left}
        with writing(self.path / PROGRESS):
            draft = draft_of(self.path / PROGRESS)
            draft.write_text(json.dumps(progress | {"host": platform.node(), "pid": os.getpid()}))
            draft.replace(self.path / PROGRESS)

    def close(self) -> None:
        with suppress(OSError):
            (self.path / PROGRESS).unlink()

    def _log(self, log: str) -> Path:
        return self.path / f"{log}.jsonl"
