"""Token sequences to model inputs, in micro-batches of a bounded number of tokens."""

import zlib
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from itertools import compress, count, pairwise
from operator import ne
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from rlhf.engine.base import Placed
from rlhf.models.attention import PACKED, Packing
from rlhf.models.logits import Reader

_KEYS_PER_TOKEN = 16
"""A token's activations take about as much memory as this many tokens' keys and values."""


@dataclass(frozen=True)
class Span:
    tokens: list[int]
    first: int
    """The model's outputs are read from this position to the end."""

    @classmethod
    def last(cls, tokens: list[int]) -> "Span":
        return cls(tokens, len(tokens) - 1)


class Repeats(NamedTuple):
    columns: Tensor
    """Each column that is read, once."""
    places: list[int]
    """For each output, its place among those."""


@dataclass(frozen=True)
class Batch:
    inputs: dict[str, Any]
    rows: Tensor
    columns: Tensor
    """With `rows`: where each output is read."""
    first_column: int = 0
    repeats: Repeats | None = None
    """If packed spans read some of the same columns."""
    read: Reader | None = None
    """With one, a language model gives its figures, and holds only a block of the logits at a time."""


@dataclass(frozen=True)
class Fingerprint:
    """Tells one set of weights from another, as loaded, from the start of each tensor."""

    dtype: str
    crc32: int

    @classmethod
    def of(cls, module: nn.Module) -> "Fingerprint":
        starts = [weight.detach().flatten()[:256] for weight in module.parameters()]
        dtype = getattr(next(module.parameters()), "widened_to", starts[0].dtype)  # see mapping.py
        return cls(
            str(dtype).removeprefix("torch."),
            zlib.crc32(torch.cat(starts).float().numpy().tobytes()),
        )


class SpanModel(nn.Module):
    """A transformer that takes spans and returns one output for each position read, end to end."""

    def __init__(self, transformer: Any) -> None:
        super().__init__()
        self.transformer = transformer
        self.packed = transformer.config._attn_implementation == PACKED
        self.fingerprint = Fingerprint.of(transformer)
        self.load_in_fp32: Callable[[], nn.Module] | None = None
        """Reads the weights again, for an export of those that loading rounded."""
        self.adapter_base: str | None = None
        """What its adapters can be saved on top of, without the weights that they adapt."""
        self.starts_from_adapter = False
        self.new_tokens = range(0)
        """Those whose embeddings were added after loading."""

    def batch(self, spans: Sequence[Span], device: torch.device | None = None) -> Batch:
        """With no spans, a one-token stand-in, for a rank that has to keep step with the others."""
        device = device or next(self.parameters()).device
        return (packed_batch if self.packed else padded_batch)(spans or [Span([0], 0)], device)


def _shared_starts(spans: Sequence[Span]) -> list[int]:
    """How many tokens each span has in common with the one before it, from the start."""
    shared = [0]
    for before, span in pairwise(spans):
        differences = compress(count(), map(ne, before.tokens, span.tokens))
        shared.append(next(differences, min(len(before.tokens), len(span.tokens))))
    return shared


def packed_batch(spans: Sequence[Span], device: torch.device) -> Batch:
    """What a span shares with the one before it is computed once. Sorted spans share the most."""
    shared = _shared_starts(spans)
    packing = Packing([len(span.tokens) for span in spans], shared, device)
    tokens, positions, read = list[int](), list[int](), list[int]()
    for span, common, path in zip(spans, shared, packing.paths, strict=True):
        tokens += span.tokens[common:]
        positions += range(common, len(span.tokens))
        read += path[span.first :]
    ids, columns = torch.tensor([tokens], device=device), torch.tensor(read, device=device)
    inputs = {
        "input_ids": ids,
        "position_ids": torch.tensor([positions], device=device),
        "attention_mask": torch.ones_like(ids),
        "layout": packing,
        "use_cache": False,
    }
    distinct = {column: place for place, column in enumerate(dict.fromkeys(read))}
    repeats = None
    if len(distinct) < len(read):
        repeats = Repeats(ids.new_tensor(list(distinct)), [distinct[each] for each in read])
    return Batch(inputs, torch.zeros_like(columns), columns, repeats=repeats)


def padded_batch(spans: Sequence[Span], device: torch.device) -> Batch:
    """Padding goes on the right, where no real token of a causal model can see it."""
    width = max(len(span.tokens) for span in spans)
    ids = [span.tokens + [0] * (width - len(span.tokens)) for span in spans]
    mask = [[1] * len(span.tokens) + [0] * (width - len(span.tokens)) for span in spans]
    read = [(row, column) for row, span in enumerate(spans) for column in range(span.first, len(span.tokens))]
    inputs = {
        "input_ids": torch.tensor(ids, device=device),
        "attention_mask": torch.tensor(mask, device=device),
        "use_cache": False,
    }
    rows, columns = torch.tensor(read, device=device).T
    return Batch(inputs, rows, columns, min(span.first for span in spans))


def group(lengths: Sequence[int], budget: int, packed: bool) -> list[list[int]]:
    """Indices in groups within the budget. Packing keeps the order; padding groups like lengths."""
    order = range(len(lengths)) if packed else sorted(range(len(lengths)), key=lambda i: -lengths[i])
    groups: list[list[int]] = []
    used = 0
    for index in order:
        cost = lengths[index] if packed or not groups else lengths[groups[-1][0]]
        if not groups or used + cost > budget:
            groups.append([])
            used, cost = 0, lengths[index]
        groups[-1].append(index)
        used += cost
    return groups


def packed_groups(spans: Sequence[Span], budget: int) -> list[list[int]]:
    """Sorted, so that like spans share their starts. A prompt's answers stay together where they fit."""
    order = sorted(range(len(spans)), key=lambda index: spans[index].tokens)
    spans = [spans[index] for index in order]
    shared, groups, start = _shared_starts(spans), [], 0
    while start < len(spans):
        end = _end_of_room(spans, shared, start, budget)
        if end < len(spans):
            new_prompts = (at for at in range(end, start, -1) if shared[at] < spans[at].first)
            end = next(new_prompts, end)
        groups.append(order[start:end])
        start = end
    return groups


def _end_of_room(spans: Sequence[Span], shared: list[int], start: int, budget: int) -> int:
    """The first span that does not fit in with those from `start`.

    The budget holds for the outputs, and for the tokens computed with the keys copied. An unread start
    that all of the spans share comes on top, or a long prompt would be computed for each of its answers.
    """
    computed, on_top = len(spans[start].tokens), spans[start].first
    outputs = computed - on_top
    for at in range(start + 1, len(spans)):
        span, common = spans[at], shared[at]
        computed += len(span.tokens) - common + common // _KEYS_PER_TOKEN
        outputs += len(span.tokens) - span.first
        on_top = min(on_top, common, span.first)
        if max(computed - on_top, outputs) > budget:
            return at
    return len(spans)


def micro_batches(model: Placed, spans: Sequence[Span]) -> Iterator[tuple[list[int], Batch]]:
    """Each batch with the indices of its spans. Those are empty for a pass made only to keep step."""
    if model.module.packed:
        groups = packed_groups(spans, model.micro_batch_tokens)
    else:
        groups = group([len(span.tokens) for span in spans], model.micro_batch_tokens, packed=False)
    for indices in groups + [[]] * (model.in_step(len(groups)) - len(groups)):
        yield indices, model.module.batch([spans[index] for index in indices], model.device)


def read_spans(model: Placed, spans: Sequence[Span]) -> list[Tensor]:
    """The outputs for each span, without gradients."""
    outputs: dict[int, Tensor] = {}
    with model.inference():
        for indices, batch in micro_batches(model, spans):
            output = model(batch)
            if indices:
                sizes = [len(spans[index].tokens) - spans[index].first for index in indices]
                outputs.update(zip(indices, output.split(sizes), strict=True))
    return [outputs[index] for index in range(len(spans))]
