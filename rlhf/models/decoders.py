"""Next-token logits with a KV cache: a fast path for packed attention, and one for any causal model."""

import inspect
from collections.abc import Sequence
from functools import partial
from itertools import compress
from typing import Any, Protocol

import torch
from torch import Tensor

from rlhf.engine.base import Placed
from rlhf.models.batch import Batch, Span, micro_batches
from rlhf.models.kv_cache import KVCache, StaticKVCache, left_padded_mask
from rlhf.models.lean import lean_step

_Fork = tuple[int, int]
"""A branch, and the token that continues it."""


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
        """These rows, in this order, are the batch from now on."""
        ...


def can_refill(model: Placed) -> bool:
    """Only a static cache. The other reads all rows as far as the longest, which costs what is saved."""
    return bool(model.module.packed and model.can_replay)


def decoder_for(model: Placed, prompts: Sequence[list[int]], new_tokens: int, rows: int = 0) -> Decoder:
    """One that can be refilled may start on the first `rows` prompts alone."""
    if not model.module.packed:
        return GeneralDecoder(model, prompts, new_tokens)
    if model.can_replay:
        return StaticDecoder(model, prompts, new_tokens, rows or len(prompts))
    return BranchingDecoder(model, prompts, new_tokens)


def _last_column(inputs: dict[str, Any]) -> Batch:
    count, width = inputs["input_ids"].shape
    rows = torch.arange(count, device=inputs["input_ids"].device)
    return Batch(inputs, rows, torch.full_like(rows, width - 1), width - 1)


def _prefill(
    model: Placed, cache: KVCache | StaticKVCache, prompts: Sequence[list[int]], rows: Sequence[int]
) -> Tensor:
    """Puts the prompts in these rows of the cache, and gives their logits."""
    logits: dict[int, Tensor] = {}
    for indices, batch in micro_batches(model, list(map(Span.last, prompts))):
        filled = [rows[index] for index in indices]
        if filled:
            cache.expect_prompts(filled, batch.inputs["layout"].lengths)
            batch.inputs["layout"].cache = cache
        logits.update(zip(filled, model(batch), strict=False))
    return torch.stack([logits[row] for row in rows])


def _step(model: Placed, tokens: Tensor, positions: Tensor, cache: KVCache | StaticKVCache) -> Tensor:
    inputs = {
        "input_ids": tokens[:, None],
        "position_ids": positions[:, None],
        "attention_mask": torch.ones_like(tokens)[:, None],
        "layout": cache,
        "use_cache": False,
    }
    return model(_last_column(inputs))


class StaticDecoder:
    """A fixed number of rows, each of which can take a new prompt once its answer has ended."""

    is_static, is_lean = True, False

    def __init__(self, model: Placed, prompts: Sequence[list[int]], new_tokens: int, rows: int) -> None:
        self._model = model
        self._waiting = iter(prompts)
        self._positions = torch.tensor([len(prompt) for prompt in prompts[:rows]], device=model.device)
        self._cache = StaticKVCache(self._positions, max(map(len, prompts)), new_tokens)

    def start(self) -> Tensor:
        return self.refill(range(len(self._positions)))

    def refill(self, rows: Sequence[int]) -> Tensor:
        """Puts the next prompts in these rows, and gives their logits."""
        prompts = [next(self._waiting) for _ in rows]
        places, lengths = self._positions.new_tensor([list(rows), list(map(len, prompts))])
        self._positions[places] = lengths
        self._cache.clear(places)
        return _prefill(self._model, self._cache, prompts, rows)

    def step(self, tokens: Tensor, running: Tensor) -> Tensor:
        self._cache.expect_token(self._positions, running)
        logits = _step(self._model, tokens, self._positions, self._cache)
        self._positions += running
        return logits

    def keep(self, rows: Tensor) -> None:
        raise NotImplementedError("No row leaves a static decoder.")


class BranchingDecoder:
    """Rows whose tokens are equal so far are one branch. The model and the cache hold each branch once."""

    is_static = False

    def __init__(self, model: Placed, prompts: Sequence[list[int]], new_tokens: int) -> None:
        lean = lean_step(model.module.transformer, new_tokens)
        self._model, self._step, self.is_lean = model, lean or partial(_step, model), lean is not None
        branches: dict[tuple[int, ...], int] = {}
        self._branch_of_row = [branches.setdefault(tuple(prompt), len(branches)) for prompt in prompts]
        self._prompts = list(map(list, branches))
        self._positions = torch.tensor(list(map(len, branches)), device=model.device)
        self._cache = KVCache(self._positions, max(map(len, branches)), new_tokens, len(prompts))
        self._rows_changed = True

    def start(self) -> Tensor:
        logits = _prefill(self._model, self._cache, self._prompts, range(len(self._prompts)))
        return logits[self._branch_of_row]

    def step(self, tokens: Tensor, running: Tensor) -> Tensor:
        if tokens.is_cpu:
            self._fork(tokens.tolist(), running.tolist())
        elif self._rows_changed:  # reading its tokens would wait for a GPU, so each row is a branch
            self._fork(range(len(tokens)), [True] * len(tokens))
        positions, self._positions = self._positions, self._positions + 1
        self._cache.expect_token()
        logits = self._step(tokens.index_select(0, self._to_branches), positions, self._cache)
        return logits.index_select(0, self._to_rows)

    def keep(self, rows: Tensor) -> None:
        self._branch_of_row = [self._branch_of_row[row] for row in rows.tolist()]
        self._rows_changed = True

    def _fork(self, tokens: Sequence[int], running: list[bool]) -> None:
        forks = list(zip(self._branch_of_row, tokens, strict=True))
        places = _places(list(compress(forks, running)) or forks[:1])
        parents, row_of = [parent for parent, _ in places], {fork: row for row, fork in enumerate(forks)}
        self._branch_of_row, self._rows_changed = [places.get(fork, 0) for fork in forks], False
        self._to_rows = self._positions.new_tensor(self._branch_of_row)
        self._to_branches = self._positions.new_tensor([row_of[fork] for fork in places])
        self._positions = self._positions[parents]
        self._cache.keep(parents)


def _places(forks: list[_Fork]) -> dict[_Fork, int]:
    """The distinct forks, numbered in order. One takes its branch's place, so that few keys are copied."""
    distinct = dict.fromkeys(forks)
    heirs = {fork[0]: fork for fork in distinct if fork[0] < len(distinct)}
    others = (fork for fork in distinct if heirs.get(fork[0]) != fork)
    return {heirs.get(place) or next(others): place for place in range(len(distinct))}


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
