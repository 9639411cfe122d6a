"""Next-token logits with a KV cache: a fast path for packed attention, and one for any causal model."""

import inspect
from collections.abc import Sequence
from typing import Any, Protocol

import torch
from torch import Tensor

from rlhf.engine.base import Placed
from rlhf.models.batch import Batch, Span, micro_batches
from rlhf.models.kv_cache import KVCache, StaticKVCache, left_padded_mask
from rlhf.models.lean import lean_step


class Decoder(Protocol):
    is_static: bool
    """Its steps keep their shapes and work in place, so that they can be replayed. No row leaves it."""
    is_lean: bool
    """Its steps leave no tensor behind in the model, so they can do without autograd's bookkeeping."""

    def start(self) -> Tensor: ...

    def step(self, tokens: Tensor, running: Tensor) -> Tensor:
        """The logits of a row that is not running mean nothing."""
        ...

    def keep(self, rows: Tensor) -> None:
        """These rows, in this order, are the batch from now on. A row that keeps its place costs nothing."""
        ...


def can_refill(model: Placed) -> bool:
    """Only a static cache. The other reads all rows as far as the longest, which costs what is saved."""
    return bool(model.module.packed and model.can_replay)


def decoder_for(model: Placed, prompts: Sequence[list[int]], new_tokens: int, rows: int = 0) -> Decoder:
    """One that can be refilled may start on the first `rows` prompts alone."""
    if not model.module.packed:
        return GeneralDecoder(model, prompts, new_tokens)
    return PackedDecoder(model, prompts, new_tokens, rows or len(prompts))


def _last_column(inputs: dict[str, Any]) -> Batch:
    count, width = inputs["input_ids"].shape
    rows = torch.arange(count, device=inputs["input_ids"].device)
    return Batch(inputs, rows, torch.full_like(rows, width - 1), width - 1)


class PackedDecoder:
    def __init__(self, model: Placed, prompts: Sequence[list[int]], new_tokens: int, rows: int) -> None:
        self.is_static = static = model.can_replay
        self._lean = None if static else lean_step(model.module.transformer, new_tokens)
        self.is_lean = self._lean is not None
        self._model = model
        self._waiting = iter(prompts)
        self._positions = torch.tensor([len(prompt) for prompt in prompts[:rows]], device=model.device)
        self._cache = (StaticKVCache if static else KVCache)(
            self._positions, max(map(len, prompts)), new_tokens
        )

    def start(self) -> Tensor:
        return self.refill(range(len(self._positions)))

    def refill(self, rows: Sequence[int]) -> Tensor:
        """Puts the next prompts in these rows, and gives their logits."""
        prompts = [next(self._waiting) for _ in rows]
        places, lengths = self._positions.new_tensor([list(rows), list(map(len, prompts))])
        self._positions[places] = lengths
        if isinstance(self._cache, StaticKVCache):
            self._cache.clear(places)
        logits: dict[int, Tensor] = {}
        for indices, batch in micro_batches(self._model, list(map(Span.last, prompts))):
            filled = [rows[index] for index in indices]
            if filled:
                self._cache.expect_prompts(filled, batch.inputs["layout"].lengths)
                batch.inputs["layout"].cache = self._cache
            logits.update(zip(filled, self._model(batch), strict=False))
        return torch.stack([logits[row] for row in rows])

    def step(self, tokens: Tensor, running: Tensor) -> Tensor:
        self._cache.expect_token(self._positions, running)
        if self._lean and isinstance(self._cache, KVCache):
            logits = self._lean(tokens, self._positions, self._cache)
        else:
            inputs = {
                "input_ids": tokens[:, None],
                "position_ids": self._positions[:, None],
                "attention_mask": torch.ones_like(tokens)[:, None],
                "layout": self._cache,
                "use_cache": False,
            }
            logits = self._model(_last_column(inputs))
        self._positions += running
        return logits

    def keep(self, rows: Tensor) -> None:
        assert isinstance(self._cache, KVCache)
        self._positions = self._positions[rows]
        self._cache.keep(rows)


class GeneralDecoder:
    """Left padding and the model's own cache. Finished rows stay, since not every cache can drop them."""

    is_static = is_lean = False

    def __init__(self, model: Placed, prompts: Sequence[list[int]], new_tokens: int) -> None:
        self._model = model
        self._width = longest = max(map(len, prompts))
        self._prompts = torch.tensor([[0] * (longest - len(p)) + p for p in prompts], device=model.device)
        lengths = torch.tensor([len(prompt) for prompt in prompts], device=model.device)
        self._mask = left_padded_mask(lengths, longest, new_tokens).long()
        self._rows = torch.arange(len(prompts), device=model.device)
        self._inputs: dict[str, Any] = {"use_cache": True}
        self._takes_positions = (
            "position_ids" in inspect.signature(model.module.transformer.forward).parameters
        )

    def start(self) -> Tensor:
        return self._forward(self._prompts)

    def step(self, tokens: Tensor, running: Tensor) -> Tensor:
        self._width += 1
        return self._forward(tokens.new_zeros(len(self._mask)).index_copy(0, self._rows, tokens)[:, None])

    def keep(self, rows: Tensor) -> None:
        self._rows = self._rows[rows]

    def _forward(self, tokens: Tensor) -> Tensor:
        mask = self._mask[:, : self._width]
        self._inputs.update(input_ids=tokens, attention_mask=mask)
        if self._takes_positions:
            self._inputs["position_ids"] = (mask.cumsum(1) - 1).clamp(min=0)[:, -tokens.shape[1] :]
        return self._model(_last_column(self._inputs))[self._rows]
