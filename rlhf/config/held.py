"""Data and models that a Python program gives as objects, where a config file gives a path."""

import difflib
from collections.abc import Mapping
from typing import Any

_SOURCE_KEYS = ("path", "name", "split", "column", "encoding", "weight", "deepspeed_chat_split")


class Held(str):
    """Stands for a path until the object has been written to one."""

    given: Any
    tokenizer: Any

    @classmethod
    def of(cls, given: Any, tokenizer: Any = None) -> "Held":
        held = cls(f"<{type(given).__name__} in memory>")
        held.given, held.tokenizer = given, tokenizer
        return held


def is_model(given: Any) -> bool:
    return hasattr(given, "save_pretrained") and hasattr(given, "state_dict")


def is_data(given: Any) -> bool:
    """A Dataset, a DatasetDict, an Arrow table, a data frame of pandas or Polars, or a list of rows."""
    if hasattr(type(given), "column_names") or hasattr(type(given), "columns"):
        return True
    first = given[0] if isinstance(given, list | tuple) and given else None
    # A list of sources holds mappings too, but with a source's keys alone, even if misspelt.
    return isinstance(first, Mapping) and not all(
        difflib.get_close_matches(str(key), _SOURCE_KEYS, cutoff=0.8) for key in first
    )
