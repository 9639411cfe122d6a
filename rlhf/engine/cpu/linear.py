"""Faster linear layers for a CPU: oneDNN's product, and weight gradients summed in place."""

import os
from collections.abc import Callable
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from rlhf.engine.cpu.gradients import GradientBlock

_LARGE_WEIGHT = 2**16
"""With fewer elements, the detour through Python costs more than it saves."""
_CACHED_WEIGHT = 2**18
"""One no larger stays in a core's cache, and oneDNN takes longer to start on it than MKL to finish."""
_FEW_ROWS = range(3, 97)
_FEWEST_ROWS = range(2, 5)
"""Without AVX-512, MKL multiplies these faster than oneDNN, if the weight comes first."""
_USUAL_ROWS = 8


def limit_kernel_caches() -> None:
    """oneDNN and torch's wrapper each keep 1,024 kernels of about 1 MB, and each length is a new one."""
    for name in ("ONEDNN_PRIMITIVE_CACHE_CAPACITY", "LRU_CACHE_CAPACITY"):
        os.environ.setdefault(name, "32")


def speed_up_linear_layers(module: nn.Module, gradients: GradientBlock | None) -> None:
    """In fp32. `gradients` is None for a frozen module."""
    for layer in filter(_is_large_linear, module.modules()):
        layer.forward = partial(_forward, layer, gradients)


def repacked(layer: Any, dtype: torch.dtype) -> Callable[[Tensor], Tensor]:
    """The layer's forward pass with its present weight, copied into the order in which oneDNN reads it.

    Every other product makes that copy anew, which for a few rows takes as long as the arithmetic.
    """
    if not (_is_large_linear(layer) and _has_onednn() and _can_repack(dtype)):
        return layer.forward
    weight = layer.weight.detach().to(dtype)
    weight = _repack(weight.T.contiguous() if isinstance(layer, Conv1D) else weight)
    bias = None if layer.bias is None else layer.bias.detach().to(dtype)
    return lambda input: _onednn(input.to(dtype), weight, bias)


def _is_large_linear(layer: Any) -> bool:
    """A subclass may compute something else."""
    return type(layer) in (nn.Linear, Conv1D) and layer.weight.numel() >= _LARGE_WEIGHT


def _forward(layer: Any, gradients: GradientBlock | None, input: Tensor) -> Tensor:
    flipped = isinstance(layer, Conv1D)  # GPT-2's weights are [inputs, outputs]
    if not torch.is_grad_enabled():
        return _product(input, layer.weight.T if flipped else layer.weight, layer.bias)
    output = _Linear.apply(input.reshape(-1, input.shape[-1]), layer.weight, layer.bias, flipped, gradients)
    return output.unflatten(0, input.shape[:-1]) if input.ndim > 1 else output[0]


def _product(input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """torch calls MKL, which copies the whole weight first, and on AMD's cores leaves AVX-512 idle."""
    rows = input.numel() // weight.shape[1]
    if weight.numel() <= _CACHED_WEIGHT or input.ndim < 2 or not rows or not _has_onednn():
        return nn.functional.linear(input, weight, bias)
    has_avx512 = torch.backends.cpu.get_cpu_capability() == "AVX512"
    fewest = rows in _FEWEST_ROWS and not has_avx512
    if (fewest or rows in _FEW_ROWS) and weight.is_contiguous():
        # With the factors swapped it is the few rows that are copied, and the weight is read once.
        multiply = nn.functional.linear if fewest else _onednn
        output = multiply(weight, input.reshape(rows, -1).contiguous()).T.contiguous()
        return (output if bias is None else output.add_(bias)).view(*input.shape[:-1], -1)
    return _onednn(input, weight, bias) if has_avx512 else nn.functional.linear(input, weight, bias)


def _onednn(input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    return torch.ops.mkldnn._linear_pointwise(input, weight, bias, "none", [], "")


@cache
def _has_onednn() -> bool:
    """The operator is private, so another torch may lack it or take other arguments."""
    one = torch.ones(1, 1, dtype=torch.float32)
    try:
        _onednn(one, one)
    except (AttributeError, RuntimeError):
        return False
    return torch.backends.cpu.get_cpu_capability().startswith("AVX")


def _repack(weight: Tensor) -> Tensor:
    return torch.ops.mkldnn._reorder_linear_weight(weight, _USUAL_ROWS)


@cache
def _can_repack(dtype: torch.dtype) -> bool:
    """Private too, and oneDNN has no bf16 on older processors."""
    one = torch.ones(1, 1, dtype=dtype)
    try:
        _onednn(one, _repack(one))
    except (AttributeError, RuntimeError):
        return False
    return True


class _Linear(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        input: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        flipped: bool,
        gradients: GradientBlock | None,
    ) -> Tensor:
        if weight.requires_grad:
            ctx.save_for_backward(input)
        # Under gradient checkpointing a saved weight would come back as another tensor.
        ctx.weight, ctx.flipped, ctx.gradients = weight, flipped, gradients
        return _product(input, weight.T if flipped else weight, bias)

    @staticmethod
    def backward(ctx: Any, *outputs: Tensor) -> tuple[Tensor | None, ...]:
        (gradient,), (for_input, for_weight, for_bias, *_) = outputs, ctx.needs_input_grad
        if for_weight:
            total = ctx.gradients.gradient_of(ctx.weight)
            (total.T if ctx.flipped else total).addmm_(gradient.T, *ctx.saved_tensors)
        input_gradient = (
            _product(gradient, ctx.weight if ctx.flipped else ctx.weight.T) if for_input else None
        )
        return input_gradient, None, gradient.sum(0) if for_bias else None, None, None
