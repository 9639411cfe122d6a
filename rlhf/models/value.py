"""A causal trunk with one number at each position: the critic, and causal reward models."""

import json
from enum import Enum, auto
from typing import Any

import torch
from torch import Tensor, nn
from transformers import MODEL_FOR_CAUSAL_LM_MAPPING, MODEL_MAPPING, AutoModel

from rlhf.core.errors import InputError
from rlhf.models import files
from rlhf.models.batch import Batch, Fingerprint, SpanModel
from rlhf.models.loading import LoadOptions, from_pretrained, load_transformer, refuse

HEAD_FILE = "value_head.safetensors"
_DEEPSPEED_CHAT_PREFIXES = ("rwtransformer.", "rwtranrsformer.")
_WEIGHT_FILES = ("model.safetensors", "pytorch_model.bin")
_ADAPTER_FILES = ("adapter_model.safetensors", "adapter_model.bin")


class Head(nn.Module):
    """Multiplies in fp32 whatever the compute type, since a reward's offset may dwarf its spread."""

    def __init__(self, weight: Tensor, bias: Tensor | None = None, has_bias: bool = True) -> None:
        super().__init__()
        self.weight = nn.Parameter(weight.detach().clone())
        bias = weight.new_zeros(len(weight)) if bias is None else bias.detach().clone()
        self.bias = nn.Parameter(bias) if has_bias else None

    def forward(self, hidden: Tensor) -> Tensor:
        product = (hidden.float()[..., None, :] * self.weight.float()).sum(-1)
        return product if self.bias is None else product + self.bias.float()


class ValueModel(SpanModel):
    def __init__(self, trunk: Any, head: Head) -> None:
        super().__init__(trunk)
        self.head = head
        self.fingerprint = Fingerprint.of(self)
        self.eval()

    def forward(self, batch: Batch) -> Tensor:
        """[positions read, labels]"""
        return self.head(self.transformer(**batch.inputs).last_hidden_state[batch.rows, batch.columns])


class Format(Enum):
    CLASSIFIER = auto()
    DEEPSPEED_CHAT = auto()
    EXPORTED_CRITIC = auto()
    NO_HEAD = auto()


def detect_format(location: str, may_download: bool = True) -> Format:
    """With no weights to look at, a model in DeepSpeed-Chat's format passes for one with no head."""
    if files.find(location, HEAD_FILE):
        return Format.EXPORTED_CRITIC
    if files.adapter_base(location):
        if not (may_download or files.is_local(location, *_ADAPTER_FILES)):
            with files.loading(location):
                settings = json.loads(files.required(location, "adapter_config.json").read_bytes())
            return Format.CLASSIFIER if settings.get("task_type") == "SEQ_CLS" else Format.NO_HEAD
        saved = _weights(location, _ADAPTER_FILES)
        return (
            Format.CLASSIFIER if any(".score." in k or ".classifier." in k for k in saved) else Format.NO_HEAD
        )
    architectures = files.read_config(location).architectures or []
    saved = _weights(location) if may_download or files.is_local(location, *_WEIGHT_FILES) else {}
    if any(key.startswith((*_DEEPSPEED_CHAT_PREFIXES, "v_head.")) for key in saved):
        return Format.DEEPSPEED_CHAT
    is_classifier = any(name.endswith("ForSequenceClassification") for name in architectures)
    return Format.CLASSIFIER if is_classifier else Format.NO_HEAD


def output_width(config: Any) -> int:
    """OPT-350m projects its hidden states down before they leave the trunk."""
    return int(getattr(config, "word_embed_proj_dim", None) or config.get_text_config().hidden_size)


def is_causal(classifier: Any) -> bool:
    head = getattr(classifier, "score", None)
    return type(classifier.config) in MODEL_FOR_CAUSAL_LM_MAPPING and isinstance(head, nn.Linear)


def as_value_model(classifier: Any) -> ValueModel | None:
    """None for an encoder, which has no value for a prefix."""
    if not is_causal(classifier):
        return None
    return ValueModel(classifier.base_model, Head(classifier.score.weight, classifier.score.bias))


def load_exported_critic(location: str, options: LoadOptions) -> ValueModel:
    path = files.find(location, HEAD_FILE)
    assert path is not None
    with files.loading(location):
        head = files.read_tensors(path)
        return ValueModel(
            load_transformer(AutoModel, location, options), Head(head["weight"], head.get("bias"))
        )


def load_deepspeed_chat(location: str, options: LoadOptions) -> ValueModel:
    config, saved = files.read_config(location), _weights(location)
    refuse(location, "has zero-length weights", (key for key, tensor in saved.items() if not tensor.numel()))
    refuse(location, "lacks the weights", {"v_head.weight"} - set(saved))
    if saved["v_head.weight"].shape != (1, output_width(config)):
        raise InputError(
            f"v_head.weight in '{location}' is {list(saved['v_head.weight'].shape)}, but its config.json "
            f"calls for [1, {output_width(config)}]. Use the config of the model it was trained from."
        )
    trunk_weights = {
        key.removeprefix(prefix): tensor
        for key, tensor in saved.items()
        for prefix in _DEEPSPEED_CHAT_PREFIXES
        if key.startswith(prefix)
    }
    trunk = from_pretrained(MODEL_MAPPING[type(config)], location, config, options, trunk_weights)
    bias = saved.get("v_head.bias", torch.zeros(1))
    return ValueModel(trunk, Head(saved["v_head.weight"].float(), bias.float()))


def _weights(location: str, names: tuple[str, ...] = _WEIGHT_FILES) -> dict[str, Tensor]:
    path = files.find(location, *names)
    with files.loading(location):
        return files.read_tensors(path) if path else {}
