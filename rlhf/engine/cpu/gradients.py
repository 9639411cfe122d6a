"""Sums a CPU model's gradients in place.

Autograd makes a new tensor for each weight in each micro-batch, and then adds it. A GPU's allocator makes
that cheap. On a CPU every new page is a fault, and the pieces scatter the heap so that it never shrinks.
"""

from functools import partial

import torch
from torch import Tensor, nn


class GradientBlock:
    """One fp32 allocation for all of a module's gradients, which lasts from step to step."""

    def __init__(self, module: nn.Module) -> None:
        self._weights = [weight for weight in module.parameters() if weight.requires_grad]
        self._places: dict[Tensor, Tensor] = {}
        for weight in self._weights:
            weight.register_hook(partial(self._before_autograd_adds, weight))
        for layer in module.modules():
            if isinstance(layer, nn.Embedding):
                layer.sparse = not layer.scale_grad_by_freq  # only the rows that were read are added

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
