"""Attention with no padding. Models reach it through transformers' attention interface."""

from functools import cached_property, partial
from itertools import accumulate, chain
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad, scaled_dot_product_attention
from transformers import AttentionInterface

from rlhf.models.flash import flash_attention, has_flash
from rlhf.models.kv_cache import KVCache, StaticKVCache

PACKED = "rlhf_packed"
_PACKABLE = {"gpt2", "opt", "llama", "mistral", "qwen2", "qwen3"}
"""Plain causal attention, and nothing else that mixes positions. Each is tested against the general path."""
_PAIRS_PER_CALL = 2400
"""A call of torch's attention costs about as much as this many masked pairs of a query and a key."""
_LARGE_MASK = 2**20
"""torch keeps an fp32 copy of a mask for each layer's backward pass."""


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
    """Sequences laid end to end in one row. Each leaves out the start that it shares with the one before.

    The row is then a prefix tree, and a sequence is a path through it.
    """

    def __init__(self, lengths: list[int], shared: list[int], device: torch.device) -> None:
        self.lengths, self._device = lengths, device
        self.cache: KVCache | StaticKVCache | None = None
        self.paths: list[list[int]] = []
        """For each sequence, the columns that hold its tokens."""
        self._branches: list[tuple[int, list[int]]] = []
        """The sequences that have tokens of their own: how many, and the path."""
        self._width, path = 0, list[int]()
        for length, common in zip(lengths, shared, strict=True):
            own = length - common
            path = [*path[:common], *range(self._width, self._width + own)]
            self._width += own
            self.paths.append(path)
            if own:
                self._branches.append((own, path))
        self._queries = [own for own, _ in self._branches]
        self._keys = [len(path) for _, path in self._branches]
        pairs = sum(own * (len(path) - own // 2) for own, path in self._branches)
        self._is_short = self._width**2 - pairs < _PAIRS_PER_CALL * (len(self._branches) - 1)

    def attend(self, index: int, query: Tensor, key: Tensor, value: Tensor, scale: float | None) -> Tensor:
        if self.cache is not None:
            self.cache.fill(index, _gathered(key, self._all_columns), _gathered(value, self._all_columns))
        if has_flash(value):
            key, value = (_gathered(tensor, self._key_columns) for tensor in (key, value))
            query, key, value = (tensor.squeeze(0).transpose(0, 1) for tensor in (query, key, value))
            longest = max(self._queries), max(self._keys)
            return flash_attention(query, key, value, self._starts, longest, scale)[None]
        if self._is_short:
            return _attend(query, key, value, self._ancestors, scale)
        keys, values = (_gathered(tensor, self._key_columns).split(self._keys, 2) for tensor in (key, value))
        pieces = zip(query.split(self._queries, 2), keys, values, self._masks, strict=True)
        return torch.cat([_attend(*piece, scale) for piece in pieces], dim=1)

    @cached_property
    def _all_columns(self) -> Tensor | None:
        return self._columns_of(self.paths)

    @cached_property
    def _key_columns(self) -> Tensor | None:
        return self._columns_of([path for _, path in self._branches])

    def _columns_of(self, paths: list[list[int]]) -> Tensor | None:
        """None if these paths are the row as it lies."""
        columns = list(chain.from_iterable(paths))
        return torch.tensor(columns, device=self._device) if len(columns) > self._width else None

    @cached_property
    def _starts(self) -> tuple[Tensor, Tensor]:
        offsets = [[0, *accumulate(sizes)] for sizes in (self._queries, self._keys)]
        starts = torch.tensor(offsets, dtype=torch.int32, device=self._device)
        return starts[0], starts[1]

    @cached_property
    def _ancestors(self) -> Tensor:
        """[tokens, tokens]: which keys each query sees."""
        on_path = np.zeros((len(self._branches), self._width), dtype=bool)
        for row, (_, path) in enumerate(self._branches):
            on_path[row, path] = True
        return torch.from_numpy(np.tril(on_path.repeat(self._queries, axis=0))).to(self._device)

    @cached_property
    def _masks(self) -> list[Tensor | None]:
        """torch's own causal mask lines the queries up with the first keys, and these go with the last.

        Where a mask would be large and the queries are most of the keys, `_attend` pads them instead.
        """
        ones = partial(torch.ones, dtype=torch.bool, device=self._device)
        return [
            ones(own, length).tril(length - own)
            if own < length and (own * length < _LARGE_MASK or 2 * own < length)
            else None
            for own, length in zip(self._queries, self._keys, strict=True)
        ]


def _gathered(tensor: Tensor, columns: Tensor | None) -> Tensor:
    return tensor if columns is None else tensor.transpose(1, 2).index_select(1, columns).transpose(1, 2)


def _attend(query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, scale: float | None) -> Tensor:
    """Causal, if there is no mask, with the queries at the last keys."""
    if mask is None and (shared := key.shape[2] - query.shape[2]):
        return _attend(pad(query, (0, 0, shared, 0)), key, value, None, scale)[:, shared:]
    repeats = query.shape[1] // key.shape[1]
    if repeats > 1 and not key.is_cpu:  # a GPU's memory-efficient kernel cannot share key heads
        key, value = key.repeat_interleave(repeats, 1), value.repeat_interleave(repeats, 1)
    return scaled_dot_product_attention(
        query, key, value, mask, is_causal=mask is None, scale=scale, enable_gqa=key.is_cpu
    ).transpose(1, 2)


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
