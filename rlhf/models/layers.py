"""Changes to how a loaded model's layers compute. None changes what they compute."""

from functools import partial
from typing import Any

import torch
from torch.utils.checkpoint import checkpoint
from transformers.modeling_layers import GradientCheckpointingLayer

from rlhf.core.errors import InputError


def recompute_layers(model: Any) -> None:
    """Gradient checkpointing in eval mode. transformers' own needs train mode, and with it dropout."""
    layers = [layer for layer in model.modules() if isinstance(layer, GradientCheckpointingLayer)]
    if not layers:
        raise InputError(
            f"{type(model).__name__} has no layers to recompute: turn gradient_checkpointing off."
        )
    for layer in layers:
        recompute(layer)


def recompute(layer: Any) -> None:
    layer.forward = partial(_recomputed, layer.forward)


def _recomputed(forward: Any, *args: Any, **kwargs: Any) -> Any:
    if not torch.is_grad_enabled():
        return forward(*args, **kwargs)
    # ZeRO-3 empties the weights whose shapes the determinism check would compare.
    return checkpoint(partial(forward, **kwargs), *args, use_reentrant=False, determinism_check="none")
