"""Makes a ZeRO-3 model whole for a rollout: one round of collectives, instead of one for each token."""

import os
from collections import OrderedDict
from collections.abc import Iterator
from contextlib import contextmanager

import deepspeed
import psutil
import torch
from torch import nn


def fits_when_gathered(model_bytes: int, device: torch.device) -> bool:
    """Half of the free memory is left for the KV cache and the activations."""
    if device.type == "cuda":
        cached = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
        free = torch.cuda.mem_get_info(device)[0] + cached
    else:
        free = psutil.virtual_memory().available // int(os.environ.get("LOCAL_SIZE", "1"))
    return 2 * model_bytes < free


@contextmanager
def gathered(module: nn.Module, enabled: bool) -> Iterator[None]:
    if not enabled:
        yield
        return
    # ZeRO's hooks would shard each layer again as soon as it had run.
    hooks = [(part, part._forward_pre_hooks, part._forward_hooks) for part in module.modules()]
    with deepspeed.zero.GatheredParameters(list(module.parameters())):
        for part, _, _ in hooks:
            part._forward_pre_hooks, part._forward_hooks = OrderedDict(), OrderedDict()
        try:
            yield
        finally:
            for part, before, after in hooks:
                part._forward_pre_hooks, part._forward_hooks = before, after
