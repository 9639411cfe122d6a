"""Hub datasets and the folders that the `datasets` library lays out."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

from rlhf.config.data import SourceConfig
from rlhf.core.errors import InputError, first_line
from rlhf.data.rows import Row

_MEDIA = ("Image", "Audio", "Video", "Pdf")


def is_saved_dataset(folder: Path) -> bool:
    return (folder / "dataset_dict.json").is_file() or (
        (folder / "state.json").is_file() and (folder / "dataset_info.json").is_file()
    )


def has_dataset_card(folder: Path) -> bool:
    """A copy of a hub repository, whose card maps configs and splits to files."""
    card = folder / "README.md"
    return card.is_file() and b"\nconfigs:" in card.read_bytes()


def open_dataset(source: SourceConfig) -> Any:
    import datasets  # takes seconds, which a run on plain files should not pay

    local = Path(source.path).expanduser()
    try:
        if is_saved_dataset(local):
            loaded = datasets.load_from_disk(str(local))
        else:
            path = str(local) if local.exists() else source.path
            loaded = datasets.load_dataset(path, source.name, split=source.split)
    except Exception as error:  # the library and its HTTP client share no base class
        what = "the dataset folder" if local.exists() else "a local file or a hub dataset named"
        raise InputError(
            f"Cannot load {what} {source.path}: {first_line(error).rstrip('.')}. "
            "Check the path, the config name and the split, and for a hub dataset your connection and login."
        ) from None
    if isinstance(loaded, dict):
        loaded = loaded[choose_split(list(loaded), source)]
    return loaded.remove_columns([n for n, kind in loaded.features.items() if type(kind).__name__ in _MEDIA])


def choose_split(splits: list[str], source: SourceConfig) -> str:
    split = source.split or (splits[0] if len(splits) == 1 else "train")
    if split not in splits:
        raise InputError(
            f"{source.path} has no split '{split}'. It has {', '.join(splits)}. Set data.split to one."
        )
    return split


def dataset_rows(dataset: Any, label: str) -> Iterator[Row]:
    # A format saved with the dataset would turn values into tensors and hide columns.
    for number, values in enumerate(dataset.with_format(None), 1):
        yield Row(f"{label}, row {number}", values)
