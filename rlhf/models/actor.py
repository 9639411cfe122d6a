"""The actor: a causal language model that gives logits only where they are read."""

import inspect
import warnings
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor
from transformers import AutoModelForCausalLM

from rlhf.config import Config
from rlhf.config.schema import LearnerConfig
from rlhf.core.errors import InputError
from rlhf.data.template import Template
from rlhf.models import files
from rlhf.models.added_tokens import load_with_every_token
from rlhf.models.batch import Batch, SpanModel
from rlhf.models.head import after_head, changes_logits, instead_of_head
from rlhf.models.layers import recompute_layers
from rlhf.models.loading import LoadOptions, load_transformer
from rlhf.models.logits import BLOCK_ELEMENTS, Blocks, Outputs
from rlhf.models.lora import add_adapters


class LanguageModel(SpanModel):
    def __init__(self, transformer: Any, location: str | None = None) -> None:
        super().__init__(transformer)
        self.location = location
        self._loaded_size: int = transformer.get_output_embeddings().weight.shape[0]
        arguments = inspect.signature(transformer.forward).parameters
        self._can_skip_logits = "logits_to_keep" in arguments
        self._cache_name = "cache" if "cache" in arguments else "past_key_values"  # by transformers' version
        self._changes_logits = False if self.packed else changes_logits(transformer)

    @property
    def vocabulary_size(self) -> int:
        return max(self._loaded_size, self.new_tokens.stop)

    def forward(self, batch: Batch) -> Tensor:
        """[positions read, vocabulary], or what `batch.read` makes of them."""
        inputs, pick = self._narrowed(batch)
        places = batch.repeats and batch.repeats.places
        if batch.read and self._can_replace_head():
            head, read = self.transformer.get_output_embeddings(), batch.read

            def read_changed(logits: Tensor, outputs: Outputs) -> Tensor:
                return read(after_head(self.transformer, logits), outputs)

            weights = [weight for weight in head.parameters() if weight.requires_grad]
            reader = read_changed if self._changes_logits else read
            blocks = Blocks(head.forward, weights, self.vocabulary_size, reader, places)
            return instead_of_head(self.transformer, inputs, lambda hidden: blocks(pick(hidden)))
        output = self.transformer(**inputs)
        if batch.inputs["use_cache"]:
            batch.inputs[self._cache_name] = output[self._cache_name]  # the decoder passes these inputs again
        logits = pick(output.logits)
        if not batch.read:
            return logits[places] if places else logits
        if logits.numel() > BLOCK_ELEMENTS[logits.is_cpu]:
            warnings.warn(
                f"The output head of {type(self.transformer).__name__} cannot be run apart from it, so a "
                "pass holds all of its logits. If memory runs out, use shorter answers.",
                stacklevel=1,
            )
        return Blocks(torch.clone, [], self.vocabulary_size, batch.read, places)(logits)

    def _narrowed(self, batch: Batch) -> tuple[dict[str, Any], Callable[[Tensor], Tensor]]:
        """Inputs that spare the head what they can, and how to pick the distinct positions from the rest."""
        count, width = batch.inputs["input_ids"].shape
        if self.packed:
            columns = batch.repeats.columns if batch.repeats else batch.columns
            return batch.inputs | {"logits_to_keep": columns if count == 1 else 1}, lambda x: x.flatten(0, 1)
        skipped = batch.first_column if self._can_skip_logits else 0
        inputs = batch.inputs | ({"logits_to_keep": width - skipped} if skipped else {})
        return inputs, lambda x: x[batch.rows, batch.columns - skipped]

    def _can_replace_head(self) -> bool:
        """A hook on it expects logits, unless it is ZeRO-3's."""
        head = self.transformer.get_output_embeddings()
        is_sharded = any(hasattr(weight, "ds_id") for weight in head.parameters())
        return self._changes_logits is not None and (is_sharded or not head._forward_hooks)


def load_language_model(location: str, options: LoadOptions) -> LanguageModel:
    model = LanguageModel(load_transformer(AutoModelForCausalLM, location, options), location).eval()
    model.load_in_fp32 = lambda: load_language_model(location, LoadOptions())
    base = files.adapter_base(location)
    model.adapter_base = location if files.takes_adapters(base or location) else None
    model.starts_from_adapter = base is not None
    return model


def load_for_actor(location: str, options: LoadOptions, config: Config) -> LanguageModel:
    """The actor or its reference. A fine-tuning run is opened with the embeddings that it added."""
    if config.task != "sft" and not config.actor.lora_tokens:
        return load_language_model(location, options)
    tokens = len(files.load_tokenizer(location, config.actor.special_tokens))
    return load_with_every_token(partial(load_language_model, location), options, tokens)


def make_trainable(model: SpanModel, settings: LearnerConfig) -> None:
    if settings.lora_rank:
        add_adapters(model.transformer, settings)
    if settings.gradient_checkpointing:
        recompute_layers(model.transformer)


def pin_long_rope(model: SpanModel, longest: int) -> int | None:
    """If sequences may cross LongRoPE's original length, keep to its long factors, and return that length.

    transformers switches by the longest sequence in a pass, so sampling and training would not agree.
    """
    crossed = None
    for layer in model.modules():
        if getattr(layer, "rope_type", None) == "longrope":
            rotary: Any = layer
            if longest > (original := rotary.config.rope_parameters["original_max_position_embeddings"]):
                rotary(rotary.inv_freq, torch.tensor([[original]], device=rotary.inv_freq.device))
                rotary.rope_type, crossed = "default", original
    return crossed


def end_token_ids(model: LanguageModel, tokenizer: Any, stop_tokens: list[int | str]) -> set[int]:
    """Every id that ends an answer. It is all that is taken from the model's generation config."""
    transformer = model.transformer
    ids = {_token_id(tokenizer, token, model.vocabulary_size) for token in stop_tokens}
    for source in (transformer.generation_config, transformer.config.get_text_config(), tokenizer):
        named = getattr(source, "eos_token_id", None)
        listed: list[Any] = named if isinstance(named, list) else [named]
        ids |= {token for token in listed if token is not None and token < model.vocabulary_size}
    template = Template.of(tokenizer)
    if template and (turn_end := template.turn_end()) is not None and turn_end < model.vocabulary_size:
        ids.add(turn_end)
    if not ids:
        raise InputError("The actor has no end token. Name one in generation.stop_tokens.")
    return ids


def _token_id(tokenizer: Any, token: int | str, vocabulary_size: int) -> int:
    ids = [token] if isinstance(token, int) else tokenizer.encode(token, add_special_tokens=False)
    if len(ids) != 1 or ids[0] not in range(vocabulary_size):
        raise InputError(
            f"generation.stop_tokens: {token!r} is not one token of the actor's. "
            "List a text of several tokens under generation.stop_strings."
        )
    return int(ids[0])
