"""Checkpoints: whole fp32 tensors by name and a JSON manifest, the same for every engine and world size."""

import json
import os
import shutil
import zlib
from collections.abc import Callable, Collection, Iterator, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from copy import deepcopy
from functools import partial
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from torch import Tensor

from rlhf.core.errors import InputError, StorageError
from rlhf.engine.base import WEIGHT, Learner
from rlhf.engine.ranks import Ranks
from rlhf.runs.format import VERSION, migrated, require_layout
from rlhf.runs.storage import DRAFT_PREFIX, draft_of, publish, write_synced, writing

_MANIFEST = "manifest.json"
_KEPT = "kept-"
_SHARD_ELEMENTS = 2**25
"""Tensors pass through host memory a shard at a time."""
_BACKGROUND_BYTES = 2**26
"""A smaller checkpoint reaches the disk in no time, and is finished at once."""

Key = tuple[str, str, str]  # the model, the field and the tensor's name


class Checkpoints:
    """Every method is collective. Only the main rank touches the disk, so nodes need not share one.

    Saving only copies the tensors into the system's file cache. A thread then forces them onto the disk and
    publishes the checkpoint, while training goes on. Until then it is a draft, which a resume ignores.
    """

    def __init__(self, run_dir: Path, ranks: Ranks) -> None:
        self._root = run_dir / "checkpoints"
        self._ranks = ranks
        self._damaged: set[int] = set()
        self._writer = ThreadPoolExecutor(1)
        self._pending: list[Future[None]] = []

    def save(
        self,
        step: int,
        models: Mapping[str, Learner],
        state: dict[str, Any],
        kept: Mapping[str, Mapping[str, Tensor]],
    ) -> None:
        """`kept` holds earlier weights of the first model, by field."""
        self.wait()
        draft = draft_of(self._folder(step))
        self._ranks.on_main(lambda: self._clear_drafts(draft))
        self._damaged.discard(step)
        shards = []
        try:
            for name, tensors in _shards(models, kept):
                shards.append(name)
                self._ranks.on_main(partial(_write_shard, draft / name, tensors))
                del tensors  # before the next are gathered
        except StorageError:
            self._ranks.on_main(lambda: shutil.rmtree(draft, ignore_errors=True))
            raise
        # A copy, since the state goes on changing.
        content = deepcopy({"updates": {name: m.updates for name, m in models.items()}, "state": state})
        self._ranks.on_main(lambda: self._finish(step, shards, content))

    def wait(self) -> None:
        """Until the last checkpoint is published. Raises what went wrong on its way there."""
        self._ranks.on_main(self._join)

    def close(self) -> None:
        """Lets the thread end, on any way out of a run. Not collective."""
        self._writer.shutdown()

    def load(self, step: int, models: Mapping[str, Learner]) -> None:
        """Set the weights and the optimizers. Check `is_whole` first."""
        manifest = self._ranks.on_main(lambda: self._manifest(step))
        for name, model in models.items():
            model.updates = manifest["updates"][name]
        for shard in (name for name in manifest["shards"] if not name.startswith(_KEPT)):
            tensors = safetensors.torch.load_file(self._folder(step) / shard) if self._ranks.is_main else {}
            for key in self._ranks.gather(list(tensors))[0]:
                model_name, field, name = key.split("/")
                model = models[model_name]
                tensor = tensors[key] if tensors else torch.empty(model.shapes[name])
                model.write(name, field, self._ranks.broadcast(tensor.to(model.device)))
        for model in models.values():
            if not model.updates:
                _reset_optimizer(model)

    def tensors(self, step: int, model: str, field: str) -> dict[str, Tensor] | None:
        """On the main rank, and empty on the others. None if the checkpoint is lost."""
        if not self.is_whole(step):
            return None
        prefix, tensors = f"{model}/{field}/", dict[str, Tensor]()
        for shard in self._manifest(step)["shards"] if self._ranks.is_main else ():
            with safetensors.safe_open(self._folder(step) / shard, "pt") as file:
                keys = [key for key in file.keys() if key.startswith(prefix)]  # noqa: SIM118 (not a dict)
                tensors |= {key.removeprefix(prefix): file.get_tensor(key).clone() for key in keys}
        return tensors

    def state(self, step: int) -> dict[str, Any]:
        return dict(self._ranks.on_main(lambda: self._manifest(step))["state"])

    def is_whole(self, step: int) -> bool:
        self.wait()
        return self._ranks.on_main(lambda: self._is_whole(step))

    def newest_whole(self, note: Callable[[str], None]) -> int | None:
        steps = self.steps()
        for step in reversed(steps):
            if self.is_whole(step):
                self._damaged = {later for later in steps if later > step}
                return step
            note(f"Checkpoint {self._folder(step)} is damaged: falling back to the one before.")
        if steps:
            raise InputError(
                f"Every checkpoint in {self._root} is damaged. Start again in another output_dir."
            )
        return None

    def steps(self) -> list[int]:
        self.wait()
        return self._ranks.on_main(self._steps)

    def prune(self, newest: int, keep: int, protected: Collection[int | None]) -> None:
        def remove_old() -> None:
            steps = [step for step in self._steps() if step <= newest]
            recent = [step for step in steps if step not in self._damaged][-keep:]
            for step in steps:
                if step not in recent and step not in protected:
                    with writing(self._root):
                        shutil.rmtree(self._folder(step).rename(draft_of(self._folder(step))))

        def after_publishing(publishing: Future[None]) -> None:
            if not publishing.exception():
                remove_old()

        if self._pending:
            self._pending.append(self._writer.submit(after_publishing, self._pending[0]))
        self._ranks.on_main(lambda: None if self._pending else remove_old())

    def _join(self) -> None:
        pending, self._pending = self._pending, []
        for work in pending:
            work.result()

    def _folder(self, step: int) -> Path:
        return self._root / f"step-{step:06}"

    def _steps(self) -> list[int]:
        numbers = (path.name.removeprefix("step-") for path in self._root.glob("step-*"))
        return sorted(int(number) for number in numbers if number.isdigit())

    def _clear_drafts(self, draft: Path) -> None:
        with writing(draft):
            for stale in self._root.glob(f"{DRAFT_PREFIX}*"):
                shutil.rmtree(stale)
            draft.mkdir(parents=True)

    def _finish(self, step: int, shards: list[str], content: dict[str, Any]) -> None:
        if sum(path.stat().st_size for path in draft_of(self._folder(step)).iterdir()) < _BACKGROUND_BYTES:
            self._publish(step, shards, content)
        else:
            self._pending = [self._writer.submit(self._publish, step, shards, content)]

    def _publish(self, step: int, shards: list[str], content: dict[str, Any]) -> None:
        folder = self._folder(step)
        draft = draft_of(folder)
        try:
            with writing(folder):
                content = {"shards": {name: _synced_checksum(draft / name) for name in shards}, **content}
                require_layout(content)
                manifest = {"format_version": VERSION, "crc32": _checksum(content), "content": content}
                write_synced(draft / _MANIFEST, json.dumps(manifest).encode())
                publish(draft, folder)
        finally:
            shutil.rmtree(draft, ignore_errors=True)

    def _manifest(self, step: int) -> dict[str, Any]:
        manifest = json.loads((self._folder(step) / _MANIFEST).read_bytes())
        if manifest["format_version"] > VERSION:
            raise InputError(
                f"{self._folder(step)} has format version {manifest['format_version']}, and this release "
                f"reads up to {VERSION}. Upgrade guarded-rlhf."
            )
        if manifest["crc32"] != _checksum(manifest["content"]):
            raise ValueError("the manifest does not match its checksum")
        return migrated(manifest["content"], manifest["format_version"])

    def _is_whole(self, step: int) -> bool:
        try:
            shards = self._manifest(step)["shards"]
            return all(_file_checksum(self._folder(step) / name) == crc for name, crc in shards.items())
        except InputError:
            raise
        except (OSError, ValueError, KeyError, TypeError):
            return False


def _shards(
    models: Mapping[str, Learner], kept: Mapping[str, Mapping[str, Tensor]]
) -> Iterator[tuple[str, dict[str, Tensor]]]:
    # Before the first update there is nothing in an optimizer worth the disk space.
    fields = [(name, field) for name, m in models.items() for field in (m.fields if m.updates else [WEIGHT])]
    for number, keys in enumerate(_shard_keys(models, fields)):
        name = f"tensors-{number:05}.safetensors"
        yield name, {"/".join(key): models[key[0]].read(key[2], key[1]) for key in keys}
    for field, weights in kept.items():
        for number, keys in enumerate(_shard_keys(models, [(next(iter(models)), field)])):
            name = f"{_KEPT}{field}-{number:05}.safetensors"
            yield name, {"/".join(key): weights[key[2]] for key in keys if weights}


def _shard_keys(models: Mapping[str, Learner], fields: list[tuple[str, str]]) -> Iterator[list[Key]]:
    keys: list[Key] = []
    elements = 0
    for model, field in fields:
        for name, shape in models[model].shapes.items():
            if elements >= _SHARD_ELEMENTS:
                yield keys
                keys, elements = [], 0
            keys.append((model, field, name))
            elements += shape.numel()
    yield keys


def _reset_optimizer(model: Learner) -> None:
    for name in model.shapes:
        weight = model.read(name, WEIGHT)
        for field in model.fields[1:]:
            model.write(name, field, weight if field == "ema" else torch.zeros_like(weight))


def _write_shard(path: Path, tensors: dict[str, Tensor]) -> None:
    with writing(path):
        safetensors.torch.save_file({key: tensor.cpu().contiguous() for key, tensor in tensors.items()}, path)


def _synced_checksum(path: Path) -> int:
    with path.open("r+b") as file:
        os.fsync(file.fileno())
    return _file_checksum(path)


def _file_checksum(path: Path) -> int:
    checksum = 0
    with path.open("rb") as file:
        while block := file.read(2**20):
            checksum = zlib.crc32(block, checksum)
    return checksum


def _checksum(content: dict[str, Any]) -> int:
    return zlib.crc32(json.dumps(content).encode())
