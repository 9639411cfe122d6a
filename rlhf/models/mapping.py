"""Loads a model that is about to be sharded in the type of its files, which spares each rank a copy.

transformers leaves such weights mapped from the files, so a node's ranks share the system's one cached copy.
The engine converts them one tensor at a time, as it shards them.
"""

import json
from collections.abc import Callable
from typing import Any

import torch
from safetensors import safe_open

from rlhf.models import files

_TYPES = {"F32": torch.float32, "BF16": torch.bfloat16, "F16": torch.float16}


def load_mapped(
    load: Callable[[torch.dtype], Any], location: str, wanted: torch.dtype, compute: torch.dtype | None
) -> Any:
    """In `wanted` with no `compute` type to convert to, or if the files' own type would round anything."""
    stored = compute and _stored_type(location)
    if stored is None or stored == wanted:
        return load(wanted)
    model = load(stored)
    if any(
        each.is_floating_point() and each.dtype not in (torch.float32, compute) for each in model.buffers()
    ):
        return load(wanted)
    if wanted == torch.float32:
        for weight in model.parameters():
            weight.widened_to = wanted  # its fingerprint is then the one that a single process finds
    return model


def _stored_type(location: str) -> torch.dtype | None:
    """That of every weight in the model's safetensors files, if they have one. Its config may not tell."""
    found = files.find(location, "model.safetensors", "model.safetensors.index.json")
    if found is None:
        return None
    types = set()
    with files.loading(location):
        paths = [found]
        if found.suffix == ".json":
            names = set(json.loads(found.read_bytes())["weight_map"].values())
            paths = [files.find(location, name) or found.with_name(name) for name in sorted(names)]
        for path in paths:
            with safe_open(path, "pt") as file:
                types |= {file.get_slice(key).get_dtype() for key in file.keys()}  # noqa: SIM118 (not a dict)
    types -= {"BOOL", "I32", "I64"}
    return _TYPES.get(types.pop()) if len(types) == 1 else None
