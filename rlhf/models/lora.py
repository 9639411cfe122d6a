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
from rlhf.engine.experts import find_experts
from rlhf.models import files
from rlhf.models.four_bit import LowRank
from rlhf.models.layers import recompute
from rlhf.models.token_rows import ROWS, layers_with_token_rows

ADAPTER_FILE = "adapter_model.safetensors"
_ADAPTER = "default"


def add_adapters(model: Any, settings: LearnerConfig) -> None:
    from peft import LoraConfig, inject_adapter_in_model

    linear = [
        name
        for name, layer in model.named_modules()
        if isinstance(layer, nn.Linear | Conv1D) and layer is not model.get_output_embeddings()
    ]
    wanted = (
        [settings.lora_modules] if isinstance(settings.lora_modules, str) else settings.lora_modules or [""]
    )
    targets = [name for name in linear if any(part in name for part in wanted)]
    if missing := [part for part in wanted if not any(part in name for name in targets)]:
        raise InputError(
            f"lora_modules '{missing[0]}' is in no linear layer's name. This model's are like "
            f"'{linear[-1]}'. Leave lora_modules out to adapt them all. Embeddings and the output head are "
            "trained for the tokens in lora_tokens."
        )
    alpha = settings.lora_alpha or settings.lora_rank
    experts = find_experts(model) if settings.lora_experts else {}
    stacks = [
        f"{name}.{own}"
        for name, layer in experts.items()
        for own, weight in layer.named_parameters(recurse=False)
        if weight.ndim == 3
    ]
    config = LoraConfig(
        r=settings.lora_rank, lora_alpha=alpha, target_modules=targets, target_parameters=stacks or None
    )
    with warnings.catch_warnings(action="ignore"):  # peft announces that it has noticed Conv1D
        inject_adapter_in_model(config, model)
    for name in experts:  # peft adds the change to the whole stack, and autograd would keep that copy
        recompute(model.get_submodule(name))
    model.eval()


def _adapted(model: nn.Module) -> Iterator[tuple[str, Any]]:
    return ((name, layer) for name, layer in model.named_modules() if hasattr(layer, "lora_A"))


@contextmanager
def adapters_off(model: nn.Module) -> Iterator[None]:
    # peft's own switch also flips requires_grad, which DeepSpeed has built its hooks on.
    layers = [layer for _, layer in (*_adapted(model), *layers_with_token_rows(model))]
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
    if ids := {name: ids.tolist() for name, (ids, _) in token_rows(model, tensors).items()}:
        config.trainable_token_indices = ids
    config.save_pretrained(folder)
    stored = {saved_name(f"transformer.{name}"): tensor for name, tensor in tensors.items()}
    save_file(stored, folder / ADAPTER_FILE, metadata={"format": "pt"})


def saved_name(name: str) -> str:
    """In an adapter's file, of a learner's tensor."""
    name = name.removeprefix("transformer.").replace(f".{_ADAPTER}.", ".")
    return f"base_model.model.{name.replace(f'.{ROWS}', '.token_adapter.trainable_tokens_delta')}"


def is_adapter(name: str) -> bool:
    """A low-rank factor."""
    return ".lora_A." in name or ".lora_B." in name


def is_merged(name: str) -> bool:
    """A whole model has no such tensor: it goes into another."""
    return is_adapter(name) or name.endswith(f".{ROWS}")


def token_rows(model: nn.Module, tensors: dict[str, Tensor]) -> dict[str, tuple[Tensor, Tensor]]:
    """The ids and the rows of the trained tokens, by layer. Tied layers come once, as in `tensors`."""
    return {
        name: (layer.token_ids.cpu(), tensors[f"{name}.{ROWS}"])
        for name, layer in layers_with_token_rows(model)
        if f"{name}.{ROWS}" in tensors
    }


def without_adapters(name: str) -> str:
    """The name that a weight or a layer had before."""
    return name.replace(".base_layer", "")


def low_rank_changes(model: nn.Module, tensors: dict[str, Tensor]) -> dict[str, LowRank]:
    """For each adapted weight, by its former name. `tensors` holds a whole copy of the adapters."""
    changes = {}
    for name, layer in _adapted(model):
        up, down = (tensors[f"{name}.lora_{side}.{_ADAPTER}.weight"] for side in "BA")
        up, is_flipped = layer.scaling[_ADAPTER] * up, layer.fan_in_fan_out
        if stack := getattr(layer, "parameter_name", None):  # a pair of factors for each expert
            up = up.unflatten(1, (-1, layer.num_experts)).permute(2, 0, 1)
            down = down.unflatten(0, (layer.num_experts, -1))
            is_flipped = getattr(layer.get_base_layer(), "is_transposed", False)
        changes[without_adapters(f"{name}.{stack or 'weight'}")] = (
            (down.mT, up.mT) if is_flipped else (up, down)
        )
    return changes
