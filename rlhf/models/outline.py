"""A model as its config describes it, with no weight loaded."""

from dataclasses import dataclass, replace
from functools import lru_cache
from typing import Any, NamedTuple

import torch
from torch import nn
from transformers import AutoModelForCausalLM

from rlhf.config.schema import LearnerConfig
from rlhf.models import files
from rlhf.models.attention import PACKED, supports_packing
from rlhf.models.lora import add_adapters
from rlhf.models.quantization import BYTES_IN_4_BITS, is_stored_in_4_bits, quantizable_layers


class WeightCounts(NamedTuple):
    trained: int
    loaded: int
    """All but the adapters'."""
    in_tables: int
    """Of those, in embeddings."""
    in_4_bits: int
    unpacked: int
    """The most of these that one product unpacks."""


@dataclass(frozen=True)
class Outline:
    location: str
    config_json: str
    """So that nothing is remembered of a folder whose model has been replaced."""
    has_logits: bool
    is_quantized: bool
    lora_rank: int = 0
    lora_modules: str | tuple[str, ...] | None = None
    lora_experts: bool = False

    @classmethod
    def of(cls, location: str, has_logits: bool = False, quantize: bool = False) -> "Outline":
        shape = files.read_config(location)
        stays_in_4_bits = is_stored_in_4_bits(location, shape) and not files.adapter_base(location)
        return cls(location, shape.to_json_string(use_diff=False), has_logits, quantize or stays_in_4_bits)

    def trained_as(self, settings: LearnerConfig) -> "Outline":
        return replace(self, **_lora_of(settings))

    def packs(self, fast_path: bool) -> bool:
        shape = files.read_config(self.location)
        return fast_path and supports_packing(shape) and not files.runs_own_code(shape)

    def build(self, dtype: torch.dtype, fast_path: bool = False) -> Any:
        """On the meta device, and with no layer in 4 bits."""
        shape = files.read_config(self.location)
        attention = {"attn_implementation": PACKED} if self.packs(fast_path) else {}
        with files.loading(self.location), torch.device("meta"):
            auto_class: Any = AutoModelForCausalLM if self.has_logits else files.trunk_class(shape)
            module = files.from_config(auto_class, shape, dtype=dtype, **attention).eval()
            if self.lora_rank:
                add_adapters(module, LearnerConfig(**_lora_of(self)))
        return module

    @property
    def counts(self) -> WeightCounts:
        return _count(self)

    def frozen_bytes(self, itemsize: int) -> float:
        counts = self.counts
        return itemsize * (counts.loaded - counts.in_4_bits) + BYTES_IN_4_BITS * counts.in_4_bits

    def loading_bytes(self, itemsize: int, processes: int, stays_mapped: bool) -> float:
        """In host memory: its mapped files, and a copy for each process that converts them to `itemsize`."""
        shape, loaded = files.read_config(self.location), self.counts.loaded
        stored = (shape.dtype or torch.float32).itemsize
        if files.adapter_base(self.location):  # it is merged in fp32
            return (stored + 4 * processes) * loaded
        converts = self.is_quantized or not (stays_mapped or stored == itemsize)
        on_disk = self.frozen_bytes(stored) if is_stored_in_4_bits(self.location, shape) else stored * loaded
        return on_disk + converts * processes * self.frozen_bytes(itemsize)


@lru_cache(maxsize=32)
def _count(outline: Outline) -> WeightCounts:
    module = outline.build(torch.float32)
    layers = quantizable_layers(module) if outline.is_quantized else {}
    packed = [layer.weight.numel() for name, layer in layers.items() if "lora_" not in name]
    tables = {layer.weight for layer in module.modules() if isinstance(layer, nn.Embedding)}
    return WeightCounts(
        trained=sum(weight.numel() for weight in module.parameters() if weight.requires_grad),
        loaded=sum(weight.numel() for name, weight in module.named_parameters() if "lora_" not in name),
        in_tables=sum(table.numel() for table in tables),
        in_4_bits=sum(packed),
        unpacked=max(packed, default=0),
    )


def _lora_of(owner: Outline | LearnerConfig) -> dict[str, Any]:
    return {key: getattr(owner, key) for key in ("lora_rank", "lora_modules", "lora_experts")}
