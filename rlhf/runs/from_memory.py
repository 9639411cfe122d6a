"""Writes the objects in a config to files, so that nothing after this point knows them from any others."""

import copy
import filecmp
import json
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from rlhf.config import Config
from rlhf.config.held import Held, is_model
from rlhf.config.paths import with_texts_replaced
from rlhf.core.errors import InputError, first_line
from rlhf.data import limits
from rlhf.models import files
from rlhf.runs.storage import replacing_folder


def written_out(config: Config, folder: Path, resume: bool = False) -> dict[str, str]:
    """The path that each object has got in `folder`, by its setting."""
    paths: dict[str, str] = {}
    known: dict[tuple[int, int], Path] = {}

    def write(key: str, text: str) -> str:
        if isinstance(text, Held):
            identity = id(text.given), id(text.tokenizer)
            if identity not in known:
                known[identity] = _write(key, text, folder.absolute() / key, resume)
            paths[key] = str(known[identity])
        return text

    with_texts_replaced(config, write)
    return paths


def with_paths(config: Config, paths: dict[str, str]) -> Config:
    return with_texts_replaced(config, paths.get)


@contextmanager
def on_disk_for_now(config: Config) -> Iterator[Config]:
    """For work that has no folder of its own."""
    with TemporaryDirectory(prefix="rlhf-") as scratch:
        yield with_paths(config, written_out(config, Path(scratch)))


def _write(key: str, held: Held, folder: Path, resume: bool) -> Path:
    with replacing_folder(folder) as draft:
        if is_model(held.given):
            _write_model(key, held, draft)
        else:
            # A DatasetDict is a dictionary of splits.
            splits = held.given if isinstance(held.given, dict) else {"rows": held.given}
            for split, table in splits.items():
                _write_rows(key, _rows(table), draft / f"{split}.jsonl")
        if resume and folder.exists() and not _is_alike(draft, folder):
            raise InputError(
                f"Cannot resume: {key} is not what the run began with, which is kept in {folder}. "
                "Give that, or start a new run in another output_dir."
            )
    return folder


def _is_alike(new: Path, old: Path) -> bool:
    names = [path.name for path in new.iterdir() if path.suffix in (".jsonl", ".safetensors")]
    return len(filecmp.cmpfiles(new, old, names, shallow=False)[0]) == len(names)


def _write_model(key: str, held: Held, folder: Path) -> None:
    model, tokenizer = held.given, held.tokenizer
    if tokenizer is None:
        try:
            tokenizer = files.load_tokenizer(model.name_or_path)
        except InputError:
            owner = key.removesuffix(".model")
            raise InputError(f"{key} is a loaded model: give its tokenizer as {owner}.tokenizer.") from None
    if hasattr(model, "merge_and_unload"):  # an adapter's base may exist only in memory too
        model = copy.deepcopy(model).merge_and_unload()
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)


def _rows(table: Any) -> Iterable[Any]:
    if hasattr(type(table), "to_pylist"):  # Arrow
        return table.to_pylist()
    if hasattr(type(table), "to_dicts"):  # Polars
        return table.to_dicts()
    return table.to_dict("records") if hasattr(type(table), "iloc") else table


def _write_rows(key: str, rows: Iterable[Any], path: Path) -> None:
    with path.open("w") as file:
        for number, row in enumerate(rows, 1):
            if number > limits.MAX_ROWS:
                raise InputError(f"{key} has more than the limit of {limits.MAX_ROWS:,} rows. Use a sample.")
            limits.check_depth(row, f"{key}, row {number}")
            try:
                print(json.dumps(row, default=_plain), file=file)
            except (TypeError, ValueError) as error:
                raise InputError(
                    f"{key}, row {number}: {first_line(error)}. Convert that column to text, numbers, "
                    "lists or dictionaries, or remove it."
                ) from None


def _plain(value: Any) -> Any:
    if isinstance(value, Mapping):
        return dict(value)
    for conversion in ("tolist", "isoformat"):  # arrays and tensors; dates
        if hasattr(value, conversion):
            return getattr(value, conversion)()
    raise TypeError(f"a value of type {type(value).__name__} cannot be stored")
