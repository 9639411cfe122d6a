"""Faster linear layers for a CPU in fp32: oneDNN's product, and weight gradients summed in place."""

import os
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor, nn

from rlhf.engine.cpu.gradients import GradientBlock

_LARGE_WEIGHT = 2**16
"""With fewer elements, the detour through Python costs more than it saves."""


def speed_up_linear_layers(module: nn.Module, gradients: GradientBlock | None) -> None:
    """`gradients` is None for a frozen module."""
    # oneDNN and torch's wrapper each keep 1,024 kernels of about 1 MB, and every packed length is a new one.
    for name in ("ONEDNN_PRIMITIVE_CACHE_CAPACITY", "LRU_CACHE_CAPACITY"):
        os.environ.setdefault(name, "32")
    for layer in module.modules():
        # A subclass may compute something else.
        if type(layer) is nn.Linear and layer.weight.numel() >= _LARGE_WEIGHT:
            layer.forward = partial(_forward, layer, gradients)  # type: ignore[method-assign]


def _forward(layer: nn.Linear, gradients: GradientBlock | None, input: Tensor) -> Tensor:
    if not torch.is_grad_enabled():
        return _product(input, layer.weight, layer.bias)
    output = _Linear.apply(input.reshape(-1, layer.in_features), layer.weight, layer.bias, gradients)
    return output.view(*input.shape[:-1], layer.out_features)


def _product(input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """For fp32 torch calls MKL, which is slower on a micro-batch's few rows."""
    if input.ndim > 1 and input.numel() and _has_onednn():
        return torch.ops.mkldnn._linear_pointwise(input, weight, bias, "none", [], "")
    return nn.functional.linear(input, weight, bias)


@cache
def _has_onednn() -> bool:
    """The operator is private, so another torch may lack it or take other arguments."""
    one = torch.ones(1, 1, dtype=torch.float32)
    try:
        torch.ops.mkldnn._linear_pointwise(one, one, None, "none", [], "")
    except (AttributeError, RuntimeError):
        return False
    return torch.backends.cpu.get_cpu_capability().startswith("AVX")


class _Linear(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, input: Tensor, weight: Tensor, bias: Tensor | None, gradients: GradientBlock | None
    ) -> Tensor:
        if weight.requires_grad:
            ctx.save_for_backward(input)
        # Under gradient checkpointing a saved weight would come back as another tensor.
        ctx.weight, ctx.gradients = weight, gradients
        return _product(input, weight, bias)

    @staticmethod
    def backward(ctx: Any, *outputs: Tensor) -> tuple[Tensor | None, ...]:
        (gradient,), (for_input, for_weight, for_bias, _) = outputs, ctx.needs_input_grad
        if for_weight:
            ctx.gradients.gradient_of(ctx.weight).addmm_(gradient.T, *ctx.saved_tensors)
        input_gradient = _product(gradient, ctx.weight.T) if for_input else None
        return input_gradient, None, gradient.sum(0) if for_bias else None, None
