"""Trains some tokens' rows of the embeddings and the output head beside LoRA, and leaves the rest frozen.

peft's trainable tokens do the same, and the saved adapter is theirs. But they copy the whole table in every
pass, and so for every token that is decoded.
"""

from collections.abc import Collection, Iterator
from typing import Any

import torch
from torch import Tensor, nn

from rlhf.core.errors import InputError

ROWS = "token_rows"


class _Trained:
    """Goes in front of a layer's own class."""

    token_rows: Tensor  # [tokens, width]
    token_ids: Tensor  # [tokens], in order
    _disable_adapters = False

    def forward(self, input: Tensor) -> Tensor:
        frozen = super().forward(input)  # type: ignore[misc]
        if self._disable_adapters:
            return frozen
        return (
            self._embedded(input, frozen) if isinstance(self, nn.Embedding) else self._logits(input, frozen)
        )

    def _embedded(self, tokens: Tensor, frozen: Tensor) -> Tensor:
        places = torch.searchsorted(self.token_ids, tokens.contiguous()).clamp(max=len(self.token_ids) - 1)
        own = nn.functional.embedding(places, self.token_rows) * getattr(self, "embed_scale", 1)  # Gemma's
        return torch.where((self.token_ids[places] == tokens)[..., None], own.to(frozen.dtype), frozen)

    def _logits(self, hidden: Tensor, frozen: Tensor) -> Tensor:
        bias = getattr(self, "bias", None)
        own = nn.functional.linear(hidden, self.token_rows, None if bias is None else bias[self.token_ids])
        return frozen.index_copy(-1, self.token_ids, own.to(frozen.dtype))


def train_token_rows(transformer: Any, ids: Collection[int]) -> None:
    """The rows join the layer itself, so that ZeRO-3 gathers them with its weight. Tied layers share them."""
    shared: dict[Tensor, nn.Parameter] = {}
    layers = transformer.get_input_embeddings(), transformer.get_output_embeddings()
    for layer in filter(None, layers if ids else ()):
        if not isinstance(layer, nn.Embedding | nn.Linear) or not layer.weight.is_floating_point():
            raise InputError(
                f"LoRA cannot train tokens in a {type(layer).__name__}. Set lora_rank to 0 to train every "
                "weight, or lora_tokens to [] to leave them as they are."
            )
        in_order = torch.tensor(sorted(ids))
        rows = nn.Parameter(layer.weight.detach()[in_order].float())
        layer.register_buffer("token_ids", in_order, persistent=False)
        layer.register_parameter(ROWS, shared.setdefault(layer.weight, rows))
        layer.__class__ = type(type(layer).__name__, (_Trained, type(layer)), {})


def layers_with_token_rows(model: nn.Module) -> Iterator[tuple[str, Any]]:
    return ((name, layer) for name, layer in model.named_modules() if isinstance(layer, _Trained))
