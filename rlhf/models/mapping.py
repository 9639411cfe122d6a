"""Loads a model that is about to be sharded in the type of its files, which spares each rank a copy.

transformers leaves such weights mapped from the files, so a node's ranks share the system's one cached copy.
The engine converts them one tensor at a time, as it shards them.
"""

from collections.abc import Callable, Collection
from typing import Any

import torch

from rlhf.models import files

_PLAIN_TYPES = ({torch.float32}, {torch.bfloat16}, {torch.float16})


def load_mapped(
    load: Callable[[torch.dtype], Any], location: str, wanted: torch.dtype, compute: torch.dtype | None
) -> Any:
    """In `wanted` with no `compute` type to convert to, or if the files' own type would round anything."""
    stored = compute and _stored_type(location)
    if stored is None or stored == wanted:
        return load(wanted)
    model = load(stored)
    buffer_types = {buffer.dtype for buffer in model.buffers() if buffer.is_floating_point()}
    if buffer_types - {torch.float32, compute}:  # no engine converts them
        return load(wanted)
    if wanted == torch.float32:
        for weight in model.parameters():
            weight.widened_to = wanted  # its fingerprint is then the one that a single process finds
    return model


def draw_in_fp32(model: Any, names: Collection[str], random_state: torch.Tensor) -> None:
    """Draws these new weights again, as they come out in one process, which loads the model in fp32."""
    if names:
        torch.set_rng_state(random_state)
    for prefix, layer in model.named_modules():
        new = {own: old for own, old in layer.named_parameters(recurse=False) if f"{prefix}.{own}" in names}
        for own, old in new.items():
            setattr(layer, own, torch.nn.Parameter(old.detach().float()))
        if new:
            model._init_weights(layer)


def _stored_type(location: str) -> torch.dtype | None:
    """That of every weight in the model's files, if they have one. Its config may not tell."""
    paths = set(files.weight_files(location).values())
    with files.loading(location):
        types = {tensor.dtype for path in paths for tensor in files.read_tensors(path).values()}
    types -= {torch.bool, torch.int32, torch.int64}
    return types.pop() if types in _PLAIN_TYPES else None
