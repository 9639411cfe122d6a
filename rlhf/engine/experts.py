"""Mixture-of-experts layers, whose stacked weights autocast does not reach."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import nn


def find_experts(model: nn.Module) -> dict[str, nn.Module]:
    """The layers that hold the weights of all their experts in one tensor, by name."""
    return {
        name: layer
        for name, layer in model.named_modules()
        if "expert" in f"{type(layer).__name__} {name}".lower()
        and any(weight.ndim == 3 for weight in layer.parameters(recurse=False))
    }


def router_weights(model: nn.Module) -> set[nn.Parameter]:
    """Some routers turn autocast off, and then a rounded weight would choose other experts."""
    blocks = (block for block in model.modules() if hasattr(block, "experts"))
    routers = (
        part for block in blocks for name, part in block.named_children() if name in ("gate", "router")
    )
    return {weight for router in routers for weight in router.parameters()}


def compute_in(layer: nn.Module, dtype: torch.dtype) -> None:
    """A grouped product takes its weight's type, so fp32 experts would not match their rounded copies."""
    layer.forward = partial(_rounded_forward, layer, layer.forward, dtype)


@contextmanager
def rounded(layers: Iterable[nn.Module], dtype: torch.dtype) -> Iterator[None]:
    """The layers read copies of their matrices in `dtype`, which gradients flow through. It may be nested."""
    # An instance's own attribute is found before a parameter of the same name.
    hidden = [
        (layer, name, weight)
        for layer in layers
        for name, weight in layer.named_parameters(recurse=False)
        if weight.ndim > 1 and name not in vars(layer)
    ]
    try:
        for layer, name, weight in hidden:
            vars(layer)[name] = weight.to(dtype)
        yield
    finally:
        for layer, name, _ in hidden:
            vars(layer).pop(name, None)


def _rounded_forward(layer: nn.Module, forward: Any, dtype: torch.dtype, *args: Any, **kwargs: Any) -> Any:
    with rounded([layer], dtype):
        return forward(*args, **kwargs)
