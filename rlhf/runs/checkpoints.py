"""Checkpoints: fp32 tensors by name and a JSON manifest. Any engine and any number of ranks reads them."""

import json
import os
import shutil
import zlib
from collections.abc import Callable, Collection, Iterator, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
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
from rlhf.runs.pieces import Pieces, StoredTensors
from rlhf.runs.shares import Shares
from rlhf.runs.storage import DRAFT_PREFIX, draft_of, publish, write_synced, writing

_MANIFEST = "manifest.json"
_KEPT = "kept-"
_SHARD_ELEMENTS = 2**25
"""Tensors pass through host memory a shard at a time."""
_BACKGROUND_BYTES = 2**26
"""A rank's share that is smaller reaches the disk in no time, and is finished at once."""

Key = tuple[str, str, str]  # the model, the field and the tensor's name
Checksums = dict[str, int]


class Checkpoints:
    """Every method is collective. Each rank that sees the run's folder writes and reads its own share.

    Saving only copies the tensors into the system's file cache. A thread then forces them onto the disk while
    training goes on. Until every rank's are there the checkpoint is a draft, which a resume ignores.
    """

    def __init__(self, run_dir: Path, ranks: Ranks) -> None:
        self.shares = Shares.among_those_that_see(run_dir, ranks)
        self._root = run_dir / "checkpoints"
        self._ranks = ranks
        self._damaged: set[int] = set()
        self._writer = ThreadPoolExecutor(1)
        self._syncing: tuple[Path, Future[Checksums], Callable[[Checksums], None]] | None = None
        self._publishing: Future[None] | None = None

    def save(
        self,
        step: int,
        models: Mapping[str, Learner],
        state: dict[str, Any],
        kept: Mapping[str, Mapping[str, Tensor]],
        keep: int,
        protected: Collection[int | None],
    ) -> None:
        """`kept` holds this rank's share of earlier weights of the first model, by field.

        Once this checkpoint is published, only the newest `keep` and the `protected` ones stay.
        """
        self.wait()
        draft, names, size = draft_of(self._folder(step)), [], 0
        self._ranks.on_main(lambda: self._clear_drafts(draft))
        self._damaged.discard(step)
        with self._removing_on_failure(draft):
            for name, tensors in _shards(models, kept, self.shares):
                self._ranks.together(partial(_write_shard, draft / name, tensors))
                names += [name] if tensors else []
                size += sum(tensor.nbytes for tensor in tensors.values())
                del tensors  # before the next are read
        content = {
            "shapes": {
                name: {key: list(shape) for key, shape in m.shapes.items()} for name, m in models.items()
            },
            "updates": {name: model.updates for name, model in models.items()},
            "state": deepcopy(state),  # it goes on changing
        }
        publishing = partial(self._publish, step, content, keep, protected)
        if len(self.shares.writers) > 1:
            self._syncing = draft, self._writer.submit(_synced_checksums, draft, names), publishing
        elif self._ranks.is_main:  # which has no other rank to hear from
            self._publishing = self._writer.submit(_sync_and_publish, draft, names, publishing)
        if max(self._ranks.gather(size)) < _BACKGROUND_BYTES:
            self.wait()

    def publish_if_synced(self) -> None:
        """For between steps, since only the main thread may ask the other ranks how far they are."""
        if self._syncing and all(self._ranks.gather(self._syncing[1].done())):
            self._start_publishing()

    def wait(self) -> None:
        """Until the last checkpoint is published. Raises what went wrong on its way there."""
        self._start_publishing()
        publishing, self._publishing = self._publishing, None
        self._ranks.together(lambda: publishing and publishing.result())

    def close(self) -> None:
        """Lets the thread end, on any way out of a run. Not collective."""
        self._writer.shutdown()

    def load(self, step: int, models: Mapping[str, Learner]) -> None:
        """Set the weights and the optimizers. Check `is_whole` first."""
        manifest = self._ranks.on_main(lambda: self._manifest(step))
        pieces = self._pieces(step, manifest)
        for owner, model in models.items():
            model.updates = manifest["updates"][owner]
            for field in _stored_fields(model):
                for name, shape in model.shapes.items():
                    share = torch.empty(0)
                    if self.shares.writes:
                        share = pieces.read(f"{owner}/{field}/{name}", self.shares.span(shape))
                    self.shares.write(model, name, field, share)
            if not model.updates:
                _reset_optimizer(model, self.shares)

    def tensors(self, step: int, model: str, field: str) -> StoredTensors | None:
        """Empty on a rank that does not see the folder. None if the checkpoint is lost."""
        if not self.is_whole(step):
            return None
        manifest, prefix = self._ranks.on_main(lambda: self._manifest(step)), f"{model}/{field}/"
        pieces, shapes = self._pieces(step, manifest), manifest["shapes"].get(model, {})
        found = {name: shapes.get(name, shape) for name, shape in pieces.shapes(prefix).items()}
        return StoredTensors(pieces, prefix, found)

    def state(self, step: int) -> dict[str, Any]:
        return dict(self._ranks.on_main(lambda: self._manifest(step))["state"])

    def is_whole(self, step: int) -> bool:
        self.wait()
        checksums = self._ranks.on_main(lambda: self._checksums(step))
        if checksums is None:
            return False
        writers, rank = self.shares.writers, self._ranks.rank
        # In a manifest each rank's files lie together, so a rank checks about those that it will read.
        own = [
            name for at, name in enumerate(checksums) if writers[at * len(writers) // len(checksums)] == rank
        ]
        return all(self._ranks.gather(all(_matches(self._folder(step) / n, checksums[n]) for n in own)))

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

    def _start_publishing(self) -> None:
        if not self._syncing:
            return
        (draft, syncing, publishing), self._syncing = self._syncing, None
        with self._removing_on_failure(draft):
            by_rank = self._ranks.gather(self._ranks.together(syncing.result))
        if self._ranks.is_main:
            checksums = {name: checksum for own in by_rank for name, checksum in own.items()}
            self._publishing = self._writer.submit(publishing, checksums)

    @contextmanager
    def _removing_on_failure(self, draft: Path) -> Iterator[None]:
        try:
            yield
        except StorageError:
            self._ranks.on_main(lambda: shutil.rmtree(draft, ignore_errors=True))
            raise

    def _pieces(self, step: int, manifest: dict[str, Any]) -> Pieces:
        return Pieces(self._folder(step) / name for name in manifest["shards"] if self.shares.writes)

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

    def _publish(
        self,
        step: int,
        content: dict[str, Any],
        keep: int,
        protected: Collection[int | None],
        shards: Checksums,
    ) -> None:
        folder, content = self._folder(step), {"shards": shards, **content}
        draft = draft_of(folder)
        try:
            with writing(folder):
                require_layout(content)
                manifest = {"format_version": VERSION, "crc32": _checksum(content), "content": content}
                write_synced(draft / _MANIFEST, json.dumps(manifest).encode())
                publish(draft, folder)
        finally:
            shutil.rmtree(draft, ignore_errors=True)
        self._prune(step, keep, protected)

    def _prune(self, newest: int, keep: int, protected: Collection[int | None]) -> None:
        steps = [step for step in self._steps() if step <= newest]
        recent = [step for step in steps if step not in self._damaged][-keep:]
        for step in steps:
            if step not in recent and step not in protected:
                with writing(self._root):
                    shutil.rmtree(self._folder(step).rename(draft_of(self._folder(step))))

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

    def _checksums(self, step: int) -> Checksums | None:
        """None if the manifest is damaged."""
        try:
            return dict(self._manifest(step)["shards"])
        except InputError:
            raise
        except (OSError, ValueError, KeyError, TypeError):
            return None


def _stored_fields(model: Learner) -> tuple[str, ...]:
    """Before the first update there is nothing in an optimizer worth the disk space."""
    return model.fields if model.updates else (WEIGHT,)


def _shards(
    models: Mapping[str, Learner], kept: Mapping[str, Mapping[str, Tensor]], shares: Shares
) -> Iterator[tuple[str, dict[str, Tensor]]]:
    """This rank's files. Every rank gets as many, and they are empty on one that writes nothing."""
    ending = f"-rank{shares.ranks.rank}.safetensors" if len(shares.writers) > 1 else ".safetensors"

    def held(key: Key) -> Tensor:
        return shares.read(models[key[0]], key[2], key[1])

    def earlier(key: Key) -> Tensor:
        return kept[key[1]][key[2]]

    def file(keys: list[Key], read: Callable[[Key], Tensor]) -> dict[str, Tensor]:
        tensors = {"/".join(key): read(key) for key in keys}
        return tensors if shares.writes else {}

    fields = [(name, field) for name, model in models.items() for field in _stored_fields(model)]
    for number, keys in enumerate(_shard_keys(models, fields, shares)):
        yield f"tensors-{number:05}{ending}", file(keys, held)
    for field in kept:
        for number, keys in enumerate(_shard_keys(models, [(next(iter(models)), field)], shares)):
            yield f"{_KEPT}{field}-{number:05}{ending}", file(keys, earlier)


def _shard_keys(
    models: Mapping[str, Learner], fields: list[tuple[str, str]], shares: Shares
) -> Iterator[list[Key]]:
    keys: list[Key] = []
    elements = 0
    for model, field in fields:
        for name, shape in models[model].shapes.items():
            if elements >= _SHARD_ELEMENTS:
                yield keys
                keys, elements = [], 0
            keys.append((model, field, name))
            elements += shares.largest(shape)
    yield keys


def _reset_optimizer(model: Learner, shares: Shares) -> None:
    for name in model.shapes:
        weight = shares.read(model, name, WEIGHT)
        for field in model.fields[1:]:
            shares.write(model, name, field, weight if field == "ema" else torch.zeros_like(weight))


def _write_shard(path: Path, tensors: dict[str, Tensor]) -> None:
    if tensors:
        with writing(path):
            safetensors.torch.save_file({key: tensor.contiguous() for key, tensor in tensors.items()}, path)


def _sync_and_publish(draft: Path, names: list[str], publishing: Callable[[Checksums], None]) -> None:
    try:
        publishing(_synced_checksums(draft, names))
    finally:
        shutil.rmtree(draft, ignore_errors=True)


def _synced_checksums(draft: Path, names: list[str]) -> Checksums:
    with writing(draft):
        return {name: _synced_checksum(draft / name) for name in names}


def _matches(path: Path, checksum: int) -> bool:
    try:
        return _file_checksum(path) == checksum
    except OSError:
        return False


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
