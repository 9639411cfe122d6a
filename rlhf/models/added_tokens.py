"""Tokens that a model was not trained on: those that its tokenizer has gained, and those it never used."""

from collections.abc import Callable, Collection
from dataclasses import replace
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch.nn.functional import normalize

from rlhf.core.errors import InputError
from rlhf.data.template import Template
from rlhf.models.batch import SpanModel
from rlhf.models.loading import LoadOptions
from rlhf.models.token_rows import train_token_rows

Model = TypeVar("Model", bound=SpanModel)

_TWIN = 0.999
"""The cosine between output rows that training has only ever pushed away. SmolLM2's end of a turn has 0.9999
to its nearest in the base model, and 0.991 in the chat model."""
_BLANK = 0.05
"""Of the usual length of an embedding. Weight decay leaves less of one that no text has used."""
_ROWS_AT_ONCE = 4096
_ROLES = ("bos", "pad", "unk", "sep", "cls", "mask")


def load_with_every_token(load: Callable[[LoadOptions], Model], options: LoadOptions, tokens: int) -> Model:
    """With at least so many embeddings."""
    module = load(options)
    known = len(module.transformer.get_input_embeddings().weight)
    if tokens <= known:
        return module
    if options.dtype != torch.float32:  # an export could not make the new rows again from exact ones
        del module
        module = load(replace(options, dtype=torch.float32))
    transformer = module.transformer
    transformer.resize_token_embeddings(tokens, mean_resizing=False)
    for table in filter(None, (transformer.get_input_embeddings(), transformer.get_output_embeddings())):
        table.weight.data[known:] = table.weight.data[:known].mean(0)  # which disturbs the others least
    module.new_tokens = range(known, tokens)
    module.load_in_fp32 = lambda: load_with_every_token(load, LoadOptions(), tokens)
    return module


def train_tokens(module: SpanModel, tokenizer: Any, tokens: Collection[str] | None) -> None:
    """Once the module has its adapters. New embeddings go with any others: an adapter must hold them."""
    if not tokens:
        module.adapter_base = None if module.new_tokens else module.adapter_base
        return
    vocabulary = tokenizer.get_vocab()
    if unknown := [token for token in tokens if token not in vocabulary]:
        raise InputError(
            f"lora_tokens: {unknown[0]!r} is not in the tokenizer's vocabulary. Correct it, or add it with "
            "actor.special_tokens."
        )
    train_token_rows(module.transformer, {*module.new_tokens, *(vocabulary[token] for token in tokens)})


def untrained_tokens(module: SpanModel, tokenizer: Any, read: set[int], learned: set[int]) -> set[int]:
    """The new ones, and those of the data's added tokens that the model shows no sign of knowing."""
    transformer = module.transformer
    added = {index: token for token, index in tokenizer.get_added_vocab().items() if token.strip()}
    used = added.keys() & (read | learned)
    known = used & _declared(transformer, tokenizer, added)
    known -= _blank(transformer.get_input_embeddings().weight.detach(), known)
    if (head := transformer.get_output_embeddings()) is not None and head.weight.is_floating_point():
        known -= _twins(head.weight.detach(), sorted(known & learned))
    return {*module.new_tokens, *used - known}


def _declared(transformer: Any, tokenizer: Any, added: dict[int, str]) -> set[int]:
    """Those with a role, and the chat template's if the model is set to stop where that ends a turn."""
    ends = set[int]()
    for source in (transformer.config.get_text_config(), getattr(transformer, "generation_config", None)):
        named = getattr(source, "eos_token_id", None)
        ends.update(named if isinstance(named, list) else [] if named is None else [named])
    declared = ends | {getattr(tokenizer, f"{role}_token_id") for role in _ROLES}
    if (template := Template.of(tokenizer)) and template.turn_end() in (*ends, None):
        declared |= {index for index, token in added.items() if template.has_option(token)}
    return declared


def _blank(table: Tensor, ids: set[int]) -> set[int]:
    usual = table[:_ROWS_AT_ONCE].float().norm(dim=1).median()
    return {index for index in ids if table[index].float().norm() < _BLANK * usual}


def _twins(table: Tensor, ids: list[int]) -> set[int]:
    """Those whose row is much like another, or like the mean that a resized table is filled with."""
    own = normalize(table[ids].float())
    alike, total = torch.zeros(len(ids)), torch.zeros(table.shape[1])
    for rows in table.split(_ROWS_AT_ONCE) if ids else ():
        alike += (own @ normalize(rows.float()).T > _TWIN).sum(1)
        total += rows.float().sum(0)
    alike += own @ normalize(total, dim=0) > _TWIN
    return {index for index, count in zip(ids, alike.tolist(), strict=True) if count != 1}
