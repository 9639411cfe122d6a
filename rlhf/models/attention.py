"""Attention with no padding. Models reach it through transformers' attention interface."""

from dataclasses import dataclass
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention
from transformers import AttentionInterface

from rlhf.models.flash import flash_attention, has_flash
from rlhf.models.kv_cache import KVCache, StaticKVCache

PACKED = "rlhf_packed"
_PACKABLE = {"gpt2", "opt", "llama", "mistral", "qwen2", "qwen3"}
"""Plain causal attention, and nothing else that mixes positions. Each is tested against the general path."""


def supports_packing(config: Any) -> bool:
    unusual = ("sliding_window", "add_cross_attention", "reorder_and_upcast_attn")
    # These RoPE types depend on the longest sequence in the batch.
    rope = (getattr(config, "rope_parameters", None) or {}).get("rope_type")
    return (
        config.model_type in _PACKABLE
        and not any(getattr(config, name, None) for name in unusual)
        and rope not in ("dynamic", "longrope")
    )


@dataclass
class Packing:
    """Sequences laid end to end in one row."""

    lengths: list[int]
    starts: Tensor
    cache: KVCache | StaticKVCache | None = None

    @classmethod
    def of(cls, lengths: list[int], device: torch.device) -> "Packing":
        return cls(lengths, torch.tensor([0, *accumulate(lengths)], dtype=torch.int32, device=device))

    def attend(self, index: int, query: Tensor, key: Tensor, value: Tensor, scale: float | None) -> Tensor:
        if self.cache is not None:
            self.cache.fill(index, key, value)
        if has_flash(value):
            query, key, value = (tensor.squeeze(0).transpose(0, 1) for tensor in (query, key, value))
            longest = max(self.lengths)
            return flash_attention(query, key, value, (self.starts, self.starts), (longest, longest), scale)[
                None
            ]
        outputs = []
        shared = query.shape[1] // key.shape[1]
        pieces = zip(*(tensor.split(self.lengths, dim=2) for tensor in (query, key, value)), strict=True)
        for queries, keys, values in pieces:
            if shared > 1:
                keys, values = keys.repeat_interleave(shared, 1), values.repeat_interleave(shared, 1)
            output = scaled_dot_product_attention(queries, keys, values, is_causal=True, scale=scale)
            outputs.append(output.transpose(1, 2))
        return torch.cat(outputs, dim=1)


def _attention(
    module: Any,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: None,
    *,
    layout: Packing | KVCache | StaticKVCache,
    scaling: float | None = None,
    **unused: Any,
) -> tuple[Tensor, None]:
    return layout.attend(module.layer_idx, query, key, value, scaling), None


AttentionInterface.register(PACKED, _attention)
