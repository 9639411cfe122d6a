"""Keys and values of the tokens so far. Layers hand them over as [rows, heads, tokens, width]."""

from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

from rlhf.models.flash import flash_attention, has_flash


def cached_per_token(model_config: Any) -> int:
    """The numbers in one token's keys and values."""
    shape = model_config.get_text_config()
    heads = getattr(shape, "num_attention_heads", 0)  # a recurrent model has none
    head_width = getattr(shape, "head_dim", None) or shape.hidden_size // max(1, heads)
    return int(
        2 * shape.num_hidden_layers * (getattr(shape, "num_key_value_heads", None) or heads) * head_width
    )


def left_padded_mask(lengths: Tensor, longest: int, new_tokens: int) -> Tensor:
    return torch.arange(longest + new_tokens, device=lengths.device) >= longest - lengths[:, None]


def _attend_to_visible(
    query: Tensor, keys: Tensor, values: Tensor, visible: Tensor, scale: float | None
) -> Tensor:
    # Query heads that share a key head pose as positions, which spares copying the cache.
    grouped = query.reshape(len(query), keys.shape[1], -1, query.shape[3])
    output = scaled_dot_product_attention(grouped, keys, values, visible[:, None, None], scale=scale)
    return output.reshape(len(query), 1, query.shape[1], -1)


class KVCache:
    """Does no more work than it must. Prompts are right-aligned, so all rows write to one column."""

    def __init__(self, lengths: Tensor, longest: int, new_tokens: int, most_rows: int) -> None:
        self._visible = left_padded_mask(lengths, longest, new_tokens)
        self._column, self._most_rows = longest - 1, most_rows
        self._layers: dict[int, Tensor] = {}  # [2, most rows, heads, columns, width]

    def expect_prompts(self, rows: list[int], lengths: list[int]) -> None:
        self._rows, self._lengths = rows, lengths

    def expect_token(self) -> None:
        self._column += 1

    def fill(self, index: int, key: Tensor, value: Tensor) -> None:
        if index not in self._layers:
            columns = self._visible.shape[1]
            self._layers[index] = value.new_empty(2, self._most_rows, key.shape[1], columns, key.shape[3])
            self._written(index).zero_()  # padding is masked, but a NaN would get through
        pieces = (tensor[0].split(self._lengths, dim=1) for tensor in (key, value))
        written = self._written(index)
        for row, keys, values in zip(self._rows, *pieces, strict=True):
            slot = written[:, row, :, -keys.shape[1] :]
            slot[0], slot[1] = keys, values

    def attend(self, index: int, query: Tensor, key: Tensor, value: Tensor, scale: float | None) -> Tensor:
        keys, values = self._written(index)
        keys[:, :, -1:], values[:, :, -1:] = key, value
        return _attend_to_visible(query, keys, values, self._visible[:, : self._column + 1], scale)

    def keep(self, rows: list[int]) -> None:
        """These rows, in this order. One may be named twice, but none that is named may be overwritten."""
        self._visible = self._visible[rows]
        moves = [(place, row) for place, row in enumerate(rows) if place != row]
        for layer in self._layers.values() if moves else ():
            written = layer[:, :, :, : self._column + 1]
            for place, row in moves:
                written[:, place] = written[:, row]

    def _written(self, index: int) -> Tensor:
        return self._layers[index][:, : len(self._visible), :, : self._column + 1]


class StaticKVCache:
    """Every token runs the same kernels on the same shapes, so that a CUDA graph can replay them."""

    def __init__(self, lengths: Tensor, longest: int, new_tokens: int) -> None:
        self._count, self._width = len(lengths), longest + new_tokens
        self._columns = torch.arange(self._width, device=lengths.device)
        self._query_starts = torch.arange(self._count + 1, dtype=torch.int32, device=lengths.device)
        self._key_starts = self._query_starts * self._width
        self._layers: dict[int, Tensor] = {}  # [2, rows × columns, heads, width]

    def clear(self, rows: Tensor) -> None:
        """What an ended row went on to compute may have overflowed, and a NaN gets through a mask."""
        for layer in self._layers.values():
            layer.unflatten(1, (self._count, self._width)).index_fill_(1, rows, 0)

    def expect_prompts(self, rows: list[int], lengths: list[int]) -> None:
        slots = (
            row * self._width + self._columns[:length] for row, length in zip(rows, lengths, strict=True)
        )
        self._slots = torch.cat(list(slots))

    def expect_token(self, positions: Tensor, running: Tensor) -> None:
        """A finished row stays in the batch, and reads one key."""
        self._slots = self._key_starts[:-1] + positions
        self._used = (positions * running + 1).int()

    def fill(self, index: int, key: Tensor, value: Tensor) -> None:
        if index not in self._layers:
            self._layers[index] = value.new_zeros(2, self._count * self._width, key.shape[1], key.shape[3])
        for cached, new in zip(self._layers[index], (key, value), strict=True):
            cached.index_copy_(0, self._slots, new.transpose(1, 2).flatten(0, 1).to(cached.dtype))

    def attend(self, index: int, query: Tensor, key: Tensor, value: Tensor, scale: float | None) -> Tensor:
        self.fill(index, key, value)
        keys, values = self._layers[index]
        if has_flash(values):
            starts, longest = (self._query_starts, self._key_starts), (1, self._width)
            return flash_attention(query[:, :, 0], keys, values, starts, longest, scale, self._used)[:, None]
        keys, values = self._layers[index].unflatten(1, (self._count, self._width)).transpose(2, 3)
        return _attend_to_visible(query, keys, values, self._columns < self._used[:, None], scale)
