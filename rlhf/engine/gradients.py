"""Sums a CPU model's gradients in place.

Autograd makes a new tensor for each weight in each micro-batch, and then adds it. A GPU's allocator makes
that cheap. On a CPU every new page is a fault, and the pieces scatter the heap so that it never shrinks.
"""

from collections.abc import Callable, Collection
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

_LARGE_WEIGHT = 2**17
"""Below this, a backward pass written in Python costs more than it saves."""


def zeros_like_each(weights: Collection[Tensor]) -> list[Tensor]:
    """Views of one fp32 block, which stays out of the heap and so goes back to the system when dropped."""
    sizes = [weight.numel() for weight in weights]
    block = torch.zeros(sum(sizes), dtype=torch.float32)
    return [part.view_as(weight) for part, weight in zip(block.split(sizes), weights, strict=True)]


def accumulate_in_place(module: nn.Module) -> None:
    """From now on, each trainable weight needs a `.grad` before a backward pass."""
    for layer in module.modules():
        if not isinstance(layer, nn.Linear | nn.Embedding):
            continue
        if not layer.weight.requires_grad or layer.weight.numel() < _LARGE_WEIGHT:
            continue
        if isinstance(layer, nn.Embedding):
            layer.sparse = not layer.scale_grad_by_freq
        elif type(layer) is nn.Linear:  # a subclass may compute something else
            layer.forward = partial(_linear, layer, layer.forward)  # type: ignore[method-assign]


def _linear(layer: nn.Linear, forward: Callable[[Tensor], Tensor], input: Tensor) -> Tensor:
    if not torch.is_grad_enabled():
        return forward(input)
    output = _AccumulatingLinear.apply(input.reshape(-1, input.shape[-1]), layer.weight, layer.bias)
    return output.view(*input.shape[:-1], layer.out_features)


class _AccumulatingLinear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, input: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        ctx.save_for_backward(input)
        ctx.weight = weight  # under gradient checkpointing a saved tensor comes back without its `.grad`
        return nn.functional.linear(input, weight, bias)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        (gradient,), (input,) = gradients, ctx.saved_tensors
        ctx.weight.grad.addmm_(gradient.T, input)
        for_input, _, for_bias = ctx.needs_input_grad
        return gradient @ ctx.weight if for_input else None, None, gradient.sum(0) if for_bias else None
