"""Makes a ZeRO-3 model whole for a rollout: one round of collectives, instead of one for each token."""

import os
from collections import OrderedDict
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import deepspeed
import psutil
import torch
from torch import nn

from rlhf.engine.base import BUCKET_ELEMENTS


def fits_when_gathered(model_bytes: int, device: torch.device) -> bool:
    """Half of the free memory is left for the KV cache and the activations."""
    if device.type == "cuda":
        cached = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
        free = torch.cuda.mem_get_info(device)[0] + cached
    else:
        free = psutil.virtual_memory().available // int(os.environ.get("LOCAL_SIZE", "1"))
    return 2 * model_bytes < free


def buckets(weights: Iterable[Any]) -> list[list[Any]]:
    """Runs of weights that fit in a bucket. A larger weight is alone in its own."""
    runs: list[list[Any]] = []
    room = -1
    for weight in weights:
        size = getattr(weight, "ds_numel", weight.numel())
        if size > room:
            runs.append([])
            room = BUCKET_ELEMENTS
        runs[-1].append(weight)
        room -= size
    return runs


@contextmanager
def gathered(weights: list[Any]) -> Iterator[None]:
    """One collective for each bucket. GatheredParameters alone would make one for each tensor."""
    for bucket in buckets(weights):
        bucket[0].all_gather_coalesced(bucket).wait()
    with deepspeed.zero.GatheredParameters(weights):
        yield


@contextmanager
def whole(module: nn.Module) -> Iterator[None]:
    # ZeRO's hooks would shard each layer again as soon as it had run.
    hooks = [(part, part._forward_pre_hooks, part._forward_hooks) for part in module.modules()]
    with gathered(list(module.parameters())):
        for part, _, _ in hooks:
            part._forward_pre_hooks, part._forward_hooks = OrderedDict(), OrderedDict()
        try:
            yield
        finally:
            for part, before, after in hooks:
                part._forward_pre_hooks, part._forward_hooks = before, after
