"""Changes to how a loaded model's layers compute. None changes what they compute."""

from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint
from transformers.modeling_layers import GradientCheckpointingLayer

from rlhf.errors import InputError

_FEW_ROWS = 64
_LARGE_WEIGHT = 2**17


def recompute_layers(model: Any) -> None:
    """Gradient checkpointing in eval mode. transformers' own needs train mode, and with it dropout."""
    layers = [layer for layer in model.modules() if isinstance(layer, GradientCheckpointingLayer)]
    if not layers:
        raise InputError(
            f"{type(model).__name__} has no layers to recompute: turn gradient_checkpointing off."
        )
    for layer in layers:
        layer.forward = partial(_recomputed, layer.forward)


def _recomputed(forward: Any, *args: Any, **kwargs: Any) -> Any:
    if not torch.is_grad_enabled():
        return forward(*args, **kwargs)
    # ZeRO-3 empties the weights whose shapes the determinism check would compare.
    return checkpoint(partial(forward, **kwargs), *args, use_reentrant=False, determinism_check="none")


def speed_up_decoding(model: Any) -> None:
    """For a few rows on an x86 CPU, oneDNN's fp32 product is faster than the BLAS one that torch picks."""
    is_x86 = torch.backends.cpu.get_cpu_capability().startswith("AVX")
    if not is_x86 or not hasattr(torch.ops.mkldnn, "_linear_pointwise"):
        return
    for layer in model.modules():
        if type(layer) is nn.Linear and layer.weight.numel() >= _LARGE_WEIGHT:
            layer.forward = partial(_decoding_linear, layer)  # type: ignore[method-assign]


def _decoding_linear(layer: nn.Linear, input: Tensor) -> Tensor:
    is_decoding = 0 < input.numel() // layer.in_features <= _FEW_ROWS and not torch.is_grad_enabled()
    in_fp32 = input.dtype == layer.weight.dtype == torch.float32 and not torch.is_autocast_enabled("cpu")
    if is_decoding and in_fp32 and input.is_cpu:
        return torch.ops.mkldnn._linear_pointwise(input, layer.weight, layer.bias, "none", [], "")
    return nn.functional.linear(input, layer.weight, layer.bias)
