"""A sequence classifier as a model of spans: an encoder, or a causal model whose head is being trained."""

from dataclasses import replace
from typing import Any

import torch
from torch import Tensor
from transformers import (
    MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING,
    AutoModelForCausalLM,
    AutoModelForSequenceClassification,
)

from rlhf.core.errors import InputError
from rlhf.models import files, value
from rlhf.models.batch import Batch, SpanModel
from rlhf.models.loading import LoadOptions, from_pretrained, load_transformer
from rlhf.models.mapping import load_mapped


class Encoder(SpanModel):
    def __init__(self, transformer: Any) -> None:
        super().__init__(transformer)
        self.separator: int | None = None
        """Set where the tokens after the first of these are marked as a second segment."""
        for owner, name in (
            (transformer, "classifier"),
            (getattr(transformer, "classifier", None), "out_proj"),
        ):
            if isinstance(last := getattr(owner, name, None), torch.nn.Linear):
                setattr(owner, name, value.Head(last.weight, last.bias))

    def forward(self, batch: Batch) -> Tensor:
        """[texts, labels]"""
        ids, mask = batch.inputs["input_ids"], batch.inputs["attention_mask"]
        ids = torch.where(mask.bool(), ids, self.transformer.config.pad_token_id or 0)
        inputs = {"input_ids": ids, "attention_mask": mask}
        if self.separator is not None:
            is_separator = (ids == self.separator).long()
            inputs["token_type_ids"] = (is_separator.cumsum(1) - is_separator).clamp(max=1)
        return self.transformer(**inputs).logits.float()


class CausalClassifier(SpanModel):
    """Unlike a `ValueModel`, it keeps the head where transformers looks for it."""

    def __init__(self, transformer: Any) -> None:
        super().__init__(transformer)
        bias = transformer.score.bias
        transformer.score = value.Head(transformer.score.weight, bias, has_bias=bias is not None)

    def forward(self, batch: Batch) -> Tensor:
        """[positions read, labels]"""
        hidden = self.transformer.base_model(**batch.inputs).last_hidden_state
        return self.transformer.score(hidden[batch.rows, batch.columns])


def empty_classifier(location: str) -> Any:
    """With one logit, and no weights."""
    config = files.read_config(location)
    if type(config) not in MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING and not files.runs_own_code(config):
        raise InputError(
            f"'{location}' cannot become a reward model: transformers has no sequence classifier for its "
            f"family, {config.model_type}. Set reward.model to a model of another, such as Llama or Qwen. It "
            "need not be the actor's."
        )
    config.num_labels, config.problem_type = 1, None
    with files.loading(location), torch.device("meta"):
        return files.from_config(AutoModelForSequenceClassification, config)


def head_names(classifier: Any) -> set[str]:
    """The weights that a pretrained trunk may come without."""
    trunk = f"{classifier.base_model_prefix}."
    return {
        name for name, _ in classifier.named_parameters() if not name.startswith(trunk) or "pooler" in name
    }


def start_classifier(location: str, options: LoadOptions, seed: int) -> SpanModel:
    """A classifier with one logit. Its head is new, unless the model has such a one."""
    empty = empty_classifier(location)
    config, head = files.read_config(location), head_names(empty)
    config.num_labels, config.problem_type = 1, None
    model_class, weights = AutoModelForSequenceClassification, None
    if files.adapter_base(location):
        has_head = value.detect_format(location) is value.Format.CLASSIFIER
        whole = replace(options, quantize=False)
        merged = load_transformer(model_class if has_head else AutoModelForCausalLM, location, whole)
        model_class, weights = MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING[type(config)], merged.state_dict()

    def load(dtype: torch.dtype) -> Any:
        torch.manual_seed(seed)
        return from_pretrained(model_class, location, config, replace(options, dtype=dtype), weights, head)

    classifier = load_mapped(load, location, options.dtype, None if weights else options.mapped_for)
    return (CausalClassifier if value.is_causal(classifier) else Encoder)(classifier).eval()
