"""Where a source's rows are: in local files, or with the `datasets` library."""

import difflib
import re
from collections.abc import Iterator, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

from rlhf.config.data import SourceConfig
from rlhf.core.errors import InputError
from rlhf.data import hub
from rlhf.data.file_rows import file_rows, named_format
from rlhf.data.rows import Notes, Row

DEEPSPEED_CHAT_LOCAL = "local/jsonfile"
DEEPSPEED_CHAT_TRAIN = "data/train.json"
DEEPSPEED_CHAT_EVAL = "data/eval.json"

_HUB_ID = re.compile(r"\w[\w.-]*(/\w[\w.-]*)?", re.ASCII)
_WORKBOOK_SUFFIXES = (".xlsx", ".xlsm", ".xlsb", ".xls", ".ods")
_OTHER_FILE_SUFFIXES = (*_WORKBOOK_SUFFIXES, ".gz", ".zip", ".arrow")
_SPLITS = ("train", "test", "validation", "valid", "val", "dev", "eval")
_NOT_DATA = ("readme", "license", "dataset_info", "dataset_infos")


class Source:
    def __init__(self, config: SourceConfig) -> None:
        self.config = config
        is_alias = config.path == DEEPSPEED_CHAT_LOCAL
        self.label = DEEPSPEED_CHAT_TRAIN if is_alias else config.path
        try:
            path = Path(self.label).expanduser()
            self.is_local = path.exists()
            self.files = _local_files(path, config) if self.is_local else []
            """Empty where `datasets` does the reading."""
            if not self.is_local and not _is_hub_id(self.label):
                raise InputError(_missing(path))
        except (OSError, RuntimeError) as error:
            raise InputError(f"Cannot open {self.label}: {error}. Check the path.") from None

    @cached_property
    def dataset(self) -> Any:
        return hub.open_dataset(self.config)

    def rows(self, wanted: Sequence[str], notes: Notes) -> Iterator[Row]:
        if not self.files:
            yield from hub.dataset_rows(self.dataset, self.label)
        for path in self.files:
            yield from file_rows(path, wanted, self.config, notes)


def _is_hub_id(text: str) -> bool:
    names_a_file = named_format(Path(text)) or Path(text).suffix.lower() in _OTHER_FILE_SUFFIXES
    return bool(_HUB_ID.fullmatch(text)) and not names_a_file


def _missing(path: Path) -> str:
    neighbours = [entry.name for entry in path.parent.iterdir()] if path.parent.is_dir() else []
    nearest = difflib.get_close_matches(path.name, neighbours, n=1)
    fix = f"Did you mean {path.parent / nearest[0]}?" if nearest else "Check the path."
    if " " in path.name and not nearest:
        fix += ' To give the prompts themselves, write each as a row: {"prompt": "..."}.'
    start = "" if path.is_absolute() else f" in the working directory, {Path.cwd()}"
    return f"There is no file or folder {path}{start}. {fix}"


def _local_files(path: Path, config: SourceConfig) -> list[Path]:
    if path.is_file():
        return [path]
    if not path.is_dir():
        raise InputError(f"{path} is a pipe or a device, which cannot be read twice. Save it to a file.")
    if hub.is_saved_dataset(path) or hub.has_dataset_card(path):
        return []
    folder = path / config.name if config.name and (path / config.name).is_dir() else path
    found = [file for file in sorted(folder.rglob("*")) if _may_be_data(file, folder)]
    # A workbook beside other files is most often what they were saved from.
    files = list(filter(named_format, found)) or [f for f in found if f.suffix.lower() in _WORKBOOK_SUFFIXES]
    if not files:
        raise InputError(
            f"The folder {path} holds no JSONL, JSON, CSV, TSV, Parquet, Excel or text file. Name the file."
        )

    def files_of(split: str) -> list[Path]:
        return [file for file in files if _names_split(file.relative_to(folder), split)]

    if named := files_of(config.split or "train"):
        return named
    by_split = {split: own for split in _SPLITS if (own := files_of(split))}
    claimed = {file for own in by_split.values() for file in own}
    if unclaimed := [file for file in files if file not in claimed]:
        by_split["train"] = by_split.get("train", unclaimed)
    return by_split[hub.choose_split(list(by_split), config)]


def _names_split(file: Path, split: str) -> bool:
    return bool(re.search(rf"(?<![a-z]){re.escape(split.lower())}(?![a-z])", str(file).lower()))


def _may_be_data(file: Path, folder: Path) -> bool:
    hidden = any(part.startswith((".", "__", "~$")) for part in file.relative_to(folder).parts)
    return file.is_file() and not hidden and file.stem.lower() not in _NOT_DATA
