"""Attention with no padding. Models reach it through transformers' attention interface."""

from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention
from transformers import AttentionInterface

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
class KVCache:
    """Allocated once. Prompts are right-aligned, so that all rows write their next token to one column."""

    visible: Tensor  # [rows, columns]
    column: int
    layers: dict[int, Tensor] = field(default_factory=dict)  # [2, rows, heads, columns, width]

    def layer(self, index: int, key: Tensor, dtype: torch.dtype) -> Tensor:
        if index not in self.layers:
            rows, columns = self.visible.shape
            self.layers[index] = key.new_zeros(2, rows, key.shape[1], columns, key.shape[3], dtype=dtype)
        return self.layers[index]

    def keep(self, rows: Tensor) -> None:
        self.visible = self.visible[rows]
        for index, layer in self.layers.items():
            self.layers[index] = layer[:, rows]

    def attend(self, index: int, query: Tensor, key: Tensor, value: Tensor, scale: float | None) -> Tensor:
        """One new token for each row."""
        keys, values = self.layers[index][:, :, :, : self.column + 1]
        keys[:, :, -1:], values[:, :, -1:] = key, value
        # Query heads that share a key head pose as positions, which spares copying the cache.
        grouped = query.reshape(len(query), key.shape[1], -1, query.shape[3])
        mask = self.visible[:, None, None, : self.column + 1]
        output = scaled_dot_product_attention(grouped, keys, values, mask, scale=scale)
        return output.reshape(len(query), 1, query.shape[1], -1)


@dataclass
class Packing:
    """Sequences laid end to end in one row. With a cache, it is filled from `first_row` on."""

    lengths: list[int]
    cache: KVCache | None = None
    first_row: int = 0

    def attend(self, index: int, query: Tensor, key: Tensor, value: Tensor, scale: float | None) -> Tensor:
        outputs = []
        shared = query.shape[1] // key.shape[1]
        pieces = zip(*(tensor.split(self.lengths, dim=2) for tensor in (query, key, value)), strict=True)
        for row, (queries, keys, values) in enumerate(pieces, self.first_row):
            if self.cache is not None:
                slot = self.cache.layer(index, key, value.dtype)[:, row, :, : self.cache.column]
                slot[0, :, -keys.shape[2] :], slot[1, :, -keys.shape[2] :] = keys[0], values[0]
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
    layout: Packing | KVCache,
    scaling: float | None = None,
    **unused: Any,
) -> tuple[Tensor, None]:
    return layout.attend(module.layer_idx, query, key, value, scaling), None


AttentionInterface.register(PACKED, _attention)
