"""Token sequences to model inputs, in micro-batches of a bounded number of tokens."""

import zlib
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from rlhf.engine.base import Placed
from rlhf.models.attention import PACKED, Packing

LOG_SOFTMAX_ELEMENTS = {True: 2**21, False: 2**26}
"""Logits are read in chunks, of which a log-softmax makes fp32 copies: on a CPU, and on a GPU."""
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

    @property
    def context(self) -> tuple[int, ...]:
        """The tokens before the first that is read. Packed spans with the same context compute it once."""
        return tuple(self.tokens[: self.first])


@dataclass(frozen=True)
class Batch:
    inputs: dict[str, Any]
    rows: Tensor
    columns: Tensor
    """With `rows`: where each output is read."""
    first_column: int = 0


@dataclass(frozen=True)
class Fingerprint:
    """Tells one set of weights from another, as loaded, from the start of each tensor."""

    dtype: str
    crc32: int

    @classmethod
    def of(cls, module: nn.Module) -> "Fingerprint":
        starts = [weight.detach().flatten()[:256] for weight in module.parameters()]
        return cls(
            str(starts[0].dtype).removeprefix("torch."),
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

    def batch(self, spans: Sequence[Span], device: torch.device | None = None) -> Batch:
        """With no spans, a one-token stand-in, for a rank that has to keep step with the others."""
        device = device or next(self.parameters()).device
        return (packed_batch if self.packed else padded_batch)(spans or [Span([0], 0)], device)


def packed_batch(spans: Sequence[Span], device: torch.device) -> Batch:
    tokens, positions, read, shared = list[int](), list[int](), list[int](), list[int]()
    for index, span in enumerate(spans):
        common = span.first if index and span.context == spans[index - 1].context else 0
        tokens += span.tokens[common:]
        positions += range(common, len(span.tokens))
        read += range(len(tokens) - len(span.tokens) + span.first, len(tokens))
        shared.append(common)
    ids, columns = torch.tensor([tokens], device=device), torch.tensor(read, device=device)
    inputs = {
        "input_ids": ids,
        "position_ids": torch.tensor([positions], device=device),
        "attention_mask": torch.ones_like(ids),
        "layout": Packing([len(span.tokens) for span in spans], shared, device),
        "use_cache": False,
    }
    return Batch(inputs, torch.zeros_like(columns), columns)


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
    """Spans with one context go together. That context may come on top of the budget."""
    alike: dict[tuple[int, ...], list[int]] = {}
    for index, span in enumerate(spans):
        alike.setdefault(span.context, []).append(index)
    bundles, sizes = [], []
    for context, indices in alike.items():
        copy = len(context) // _KEYS_PER_TOKEN
        costs = [len(spans[index].tokens) - len(context) + copy for index in indices]
        for part in group(costs, budget, packed=True):
            bundles.append([indices[each] for each in part])
            sizes.append(len(context) - copy + sum(costs[each] for each in part))
    return [[index for each in part for index in bundles[each]] for part in group(sizes, budget, packed=True)]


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
