"""LoRA through peft: add adapters, switch them off for the reference, and merge them for export."""

import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from rlhf.config.schema import LearnerConfig
from rlhf.core.errors import InputError
from rlhf.models import files

_ADAPTER = "default"


def add_adapters(model: Any, settings: LearnerConfig) -> None:
    from peft import LoraConfig, inject_adapter_in_model

    linear = [
        name
        for name, layer in model.named_modules()
        if isinstance(layer, nn.Linear | Conv1D) and layer is not model.get_output_embeddings()
    ]
    targets = [name for name in linear if (settings.lora_modules or "") in name]
    if not targets:
        raise InputError(
            f"lora_modules '{settings.lora_modules}' is in no linear layer's name. "
            f"This model's are like '{linear[-1]}'."
        )
    alpha = settings.lora_alpha or settings.lora_rank
    config = LoraConfig(r=settings.lora_rank, lora_alpha=alpha, target_modules=targets)
    with warnings.catch_warnings(action="ignore"):  # peft announces that it has noticed Conv1D
        inject_adapter_in_model(config, model)
    model.eval()


def _adapted(model: nn.Module) -> Iterator[tuple[str, Any]]:
    return ((name, layer) for name, layer in model.named_modules() if hasattr(layer, "lora_A"))


@contextmanager
def adapters_off(model: nn.Module) -> Iterator[None]:
    # peft's own switch also flips requires_grad, which DeepSpeed has built its hooks on.
    layers = [layer for _, layer in _adapted(model)]
    for layer in layers:
        layer._disable_adapters = True
    try:
        yield
    finally:
        for layer in layers:
            layer._disable_adapters = False


def with_adapter(
    layer: Any, base: Callable[[Tensor], Tensor], dtype: torch.dtype
) -> Callable[[Tensor], Tensor]:
    """An adapted layer's present forward pass for [rows, width], without peft's checks and casts."""
    if layer._disable_adapters:
        return base
    down, up = (pair[_ADAPTER].weight.detach().to(dtype).T for pair in (layer.lora_A, layer.lora_B))
    scale = layer.scaling[_ADAPTER]
    return lambda input: base(input).addmm_(input.to(dtype) @ down, up, alpha=scale)


def has_adapters(model: nn.Module) -> bool:
    return any(_adapted(model))


def save_adapters(model: Any, tensors: dict[str, Tensor], base: str, task: str | None, folder: Path) -> None:
    """As peft would, so that it and transformers load the folder on top of `base`."""
    name, revision = files.name_and_revision(base)
    name = str(Path(name).absolute()) if Path(name).is_dir() else name
    config = replace(
        model.peft_config[_ADAPTER], base_model_name_or_path=name, revision=revision, task_type=task
    )
    config.save_pretrained(folder)
    stored = {f"base_model.model.{key.replace(f'.{_ADAPTER}.', '.')}": each for key, each in tensors.items()}
    save_file(stored, folder / "adapter_model.safetensors", metadata={"format": "pt"})


def merge_adapters(model: nn.Module, tensors: dict[str, Tensor]) -> None:
    """Turn a copy of `model`'s tensors into those of a model with no adapters."""
    for name, layer in _adapted(model):
        change = tensors.pop(f"{name}.lora_B.{_ADAPTER}.weight") @ tensors.pop(
            f"{name}.lora_A.{_ADAPTER}.weight"
        )
        change = layer.scaling[_ADAPTER] * (change.T if layer.fan_in_fan_out else change)
        tensors[f"{name}.weight"] = tensors.pop(f"{name}.base_layer.weight").add_(change)
        if f"{name}.base_layer.bias" in tensors:
            tensors[f"{name}.bias"] = tensors.pop(f"{name}.base_layer.bias")
