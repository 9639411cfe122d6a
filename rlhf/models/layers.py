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


class _DecodingLinear(nn.Linear):
    def forward(self, input: Tensor) -> Tensor:
        rows = input.numel() // self.in_features
        if input.device.type != "cpu" or not 1 < rows <= _FEW_ROWS or torch.is_grad_enabled():
            return super().forward(input)
        columns = input.reshape(rows, -1).T
        output = (
            self.weight @ columns if self.bias is None else self.bias[:, None].addmm(self.weight, columns)
        )
        return output.T.contiguous().view(*input.shape[:-1], -1)


def speed_up_decoding(model: Any) -> None:
    """For a few rows, a CPU's BLAS computes W·xᵀ much faster than x·Wᵀ."""
    for layer in model.modules():
        if type(layer) is nn.Linear and layer.weight.numel() >= _LARGE_WEIGHT:
            layer.__class__ = _DecodingLinear
