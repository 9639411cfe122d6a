"""Sums a CPU model's gradients in place.

Autograd makes a new tensor for each weight in each micro-batch, and then adds it. A GPU's allocator makes
that cheap. On a CPU every new page is a fault, and the pieces scatter the heap so that it never shrinks.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

_WORTH_A_PYTHON_BACKWARD = 2**17
"""Elements in a weight."""


class GradientBlock:
    """One fp32 allocation for all of a module's gradients, which lasts from step to step."""

    def __init__(self, module: nn.Module) -> None:
        self._weights = [weight for weight in module.parameters() if weight.requires_grad]
        self._places: dict[Tensor, Tensor] = {}
        for weight in self._weights:
            weight.register_hook(partial(self._before_autograd_adds, weight))
        for layer in module.modules():
            if not isinstance(layer, nn.Linear | nn.Embedding):
                continue
            if not layer.weight.requires_grad or layer.weight.numel() < _WORTH_A_PYTHON_BACKWARD:
                continue
            if isinstance(layer, nn.Embedding):
                layer.sparse = not layer.scale_grad_by_freq
            elif type(layer) is nn.Linear:  # a subclass may compute something else
                layer.forward = partial(self._linear, layer, layer.forward)  # type: ignore[method-assign]

    def gradient_of(self, weight: Tensor) -> Tensor:
        """Set on first use, so that the optimizer leaves an unused weight alone."""
        if weight.grad is None:
            if not self._places:
                sizes = [each.numel() for each in self._weights]
                parts = torch.empty(sum(sizes), dtype=torch.float32).split(sizes)
                self._places = dict(zip(self._weights, parts, strict=True))
            weight.grad = self._places[weight].view_as(weight).zero_()
        return weight.grad

    def free(self) -> None:
        self._places = {}

    def _before_autograd_adds(self, weight: Tensor, gradient: Tensor) -> None:
        self.gradient_of(weight)

    def _linear(self, layer: nn.Linear, forward: Callable[[Tensor], Tensor], input: Tensor) -> Tensor:
        if not torch.is_grad_enabled():
            return forward(input)
        output = _AccumulatingLinear.apply(input.reshape(-1, input.shape[-1]), layer.weight, layer.bias, self)
        return output.view(*input.shape[:-1], layer.out_features)


class _AccumulatingLinear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, input: Tensor, weight: Tensor, bias: Tensor | None, block: GradientBlock) -> Tensor:
        ctx.save_for_backward(input)
        # Under gradient checkpointing a saved weight would come back as another tensor.
        ctx.weight, ctx.block = weight, block
        return nn.functional.linear(input, weight, bias)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        (gradient,), (input,) = gradients, ctx.saved_tensors
        ctx.block.gradient_of(ctx.weight).addmm_(gradient.T, input)
        for_input, _, for_bias, _ = ctx.needs_input_grad
        return gradient @ ctx.weight if for_input else None, None, gradient.sum(0) if for_bias else None, None
