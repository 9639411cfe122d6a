"""Attention with no padding. Models reach it through transformers' attention interface."""

from functools import cached_property, partial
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


class Packing:
    """Sequences laid end to end in one row. One may leave out a start that it shares with the one before."""

    def __init__(self, lengths: list[int], shared: list[int], device: torch.device) -> None:
        self.lengths = lengths
        self.cache: KVCache | StaticKVCache | None = None
        self._own = [length - common for length, common in zip(lengths, shared, strict=True)]
        starts = [[0, *accumulate(sizes)] for sizes in (self._own, lengths)]
        self._starts = torch.tensor(starts, dtype=torch.int32, device=device)
        keys: list[int] = []
        whole = 0  # where the last sequence that left nothing out starts
        for start, own, common in zip(starts[0], self._own, shared, strict=False):
            whole = whole if common else start
            keys += [*range(whole, whole + common), *range(start, start + own)]
        self._keys = torch.tensor(keys, device=device) if any(shared) else None

    def attend(self, index: int, query: Tensor, key: Tensor, value: Tensor, scale: float | None) -> Tensor:
        if self._keys is not None:
            key, value = (x.transpose(1, 2).index_select(1, self._keys).transpose(1, 2) for x in (key, value))
        if self.cache is not None:
            self.cache.fill(index, key, value)
        if has_flash(value):
            query, key, value = (tensor.squeeze(0).transpose(0, 1) for tensor in (query, key, value))
            starts, longest = (self._starts[0], self._starts[1]), (max(self._own), max(self.lengths))
            return flash_attention(query, key, value, starts, longest, scale)[None]
        repeats = query.shape[1] // key.shape[1]
        if repeats > 1 and not key.is_cpu:  # a GPU's memory-efficient kernel cannot share key heads
            key, value = key.repeat_interleave(repeats, 1), value.repeat_interleave(repeats, 1)
        attend = partial(scaled_dot_product_attention, scale=scale, enable_gqa=key.is_cpu)
        pieces = query.split(self._own, 2), key.split(self.lengths, 2), value.split(self.lengths, 2)
        outputs = [
            attend(queries, keys, values, mask, is_causal=mask is None).transpose(1, 2)
            for queries, keys, values, mask in zip(*pieces, self._masks, strict=True)
        ]
        return torch.cat(outputs, dim=1)

    @cached_property
    def _masks(self) -> list[Tensor | None]:
        """torch's own causal mask lines the queries up with the first keys, and these go with the last."""
        return [
            self._starts.new_ones(own, length, dtype=torch.bool).tril(length - own) if own < length else None
            for own, length in zip(self._own, self.lengths, strict=True)
        ]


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
