"""FlashAttention's variable-length kernel: one launch for sequences of any lengths."""

from functools import cache

import torch
from torch import Tensor

_WIDEST_HEAD = 128
"""Some cards have no backward pass for wider ones."""


def has_flash(value: Tensor) -> bool:
    width = value.shape[-1]
    fits = value.dtype.itemsize == 2 and width % 8 == 0 and width <= _WIDEST_HEAD
    return fits and value.is_cuda and _is_built_for(value.device)


@cache
def _is_built_for(device: torch.device) -> bool:
    recent = torch.cuda.get_device_capability(device) >= (8, 0) and not torch.version.hip
    return recent and torch.backends.cuda.is_flash_attention_available()


def flash_attention(
    query: Tensor,  # [tokens, heads, width], like key, value and the result
    key: Tensor,
    value: Tensor,
    starts: tuple[Tensor, Tensor],
    longest: tuple[int, int],
    scale: float | None,
    keys_used: Tensor | None = None,
) -> Tensor:
    """Causal, with a sequence's queries at its last keys.

    Pairs are for queries and keys; `starts` are int32 offsets, with the total at the end.
    """
    # torch's public wrapper of this operator takes neither shared key heads nor `keys_used` in 2.11.
    return torch.ops.aten._flash_attention_forward(
        query.to(value.dtype),  # under autocast, RoPE leaves queries and keys in fp32
        key.to(value.dtype),
        value,
        *starts,
        *longest,
        dropout_p=0.0,
        is_causal=True,
        return_debug_mask=False,
        scale=scale,
        seqused_k=keys_used,
    )[0]
