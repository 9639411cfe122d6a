"""Loads a transformer strictly: a weight that the checkpoint lacks is an error, never a random one."""

import warnings
from collections.abc import Collection, Iterable
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from rlhf.config import Config
from rlhf.core.errors import InputError
from rlhf.engine.base import Engine
from rlhf.models import files
from rlhf.models.attention import PACKED, supports_packing


@dataclass(frozen=True)
class LoadOptions:
    dtype: torch.dtype = torch.float32
    fast_path: bool = True


def learner_options(config: Config, engine: Engine, lora_rank: int) -> LoadOptions:
    """Under LoRA the loaded weights stay frozen, so the compute type is enough."""
    return LoadOptions(engine.dtype if lora_rank else torch.float32, config.train.fast_path)


def load_transformer(auto_class: Any, location: str, options: LoadOptions) -> Any:
    """In eval mode, which is what turns dropout off. An adapter comes merged into its base."""
    base = files.adapter_base(location)
    if base is None:
        return from_pretrained(auto_class, location, files.read_config(location), options)
    return _load_adapted(auto_class, location, base, options)


def from_pretrained(
    model_class: Any,
    location: str,
    config: Any,
    options: LoadOptions,
    state_dict: dict[str, Tensor] | None = None,
    supplied: Collection[str] = (),
) -> Any:
    """`supplied` names the weights that will come from elsewhere."""
    if getattr(config, "quantization_config", None):
        raise InputError(
            f"'{location}' is quantised, which this trainer refuses: int8 weights give a loss of 0.0 or NaN "
            "below compute capability 7.5 (a V100 has 7.0), and cannot be trained or merged on any card. "
            "Use the 16-bit checkpoint, with actor.lora_rank to save memory."
        )
    packs = options.fast_path and supports_packing(config) and not files.runs_own_code(config)
    source = files.source(location)
    if state_dict is not None:
        source = {"pretrained_model_name_or_path": None, "state_dict": state_dict}
    with files.loading(location):
        model, report = model_class.from_pretrained(
            source.pop("pretrained_model_name_or_path"),
            config=config,
            dtype=options.dtype,
            output_loading_info=True,
            ignore_mismatched_sizes=True,
            **source,
            **({"attn_implementation": PACKED} if packs else {}),
        )
    refuse(location, "lacks the weights", set(report["missing_keys"]) - set(supplied))
    refuse(
        location,
        "has empty or misshapen weights",
        {key for key, *_ in report["mismatched_keys"]} - set(supplied),
    )
    return model.eval()


def refuse(location: str, fault: str, keys: Iterable[str]) -> None:
    names = sorted(keys)
    if names:
        listed = ", ".join(names[:8]) + (f" and {len(names) - 8} more" if len(names) > 8 else "")
        raise InputError(
            f"'{location}' {fault}: {listed}. They would be random. Check that it is the right kind of model "
            "and was saved whole: with its head (modules_to_save, for an adapter), and gathered under ZeRO-3."
        )


def _load_adapted(auto_class: Any, location: str, base: str, options: LoadOptions) -> Any:
    from peft import PeftModel, get_peft_model_state_dict

    path = files.find(location, "adapter_model.safetensors", "adapter_model.bin")
    if path is None:
        raise InputError(f"The adapter '{location}' has no adapter_model.safetensors. Save it again.")
    with files.loading(location):
        saved = files.read_tensors(path)
    refuse(location, "has zero-length weights", (key for key, tensor in saved.items() if not tensor.numel()))
    supplied = {key.removeprefix("base_model.model."): tensor for key, tensor in saved.items()}
    config = files.read_config(base)
    for head in ("score.weight", "classifier.weight", "classifier.out_proj.weight"):
        if head in supplied:
            config.num_labels = len(supplied[head])
    try:
        # Rounded only once merged, so that an export can tell the exact weights by their rounding.
        exact = replace(options, dtype=torch.float32)
        model = from_pretrained(auto_class, base, config, exact, supplied=supplied)
    except InputError as error:
        raise InputError(f"Cannot load the adapter '{location}' on its base: {error}") from error
    with files.loading(location), warnings.catch_warnings(action="ignore"):
        _make_room_for_added_tokens(model, location, saved)
        name, revision = files.name_and_revision(location)
        adapted = PeftModel.from_pretrained(model, name, revision=revision, torch_device="cpu")
        expected = get_peft_model_state_dict(adapted, save_embedding_layers=False)
        refuse(location, "lacks the weights", set(expected) - set(saved))
        merged = adapted.merge_and_unload()
    for weight in merged.parameters():  # not the buffers: RoPE's frequencies stay in fp32
        weight.data = weight.data.to(options.dtype)
    return merged.requires_grad_(True).eval()


def _make_room_for_added_tokens(model: Any, location: str, saved: dict[str, Tensor]) -> None:
    table = model.get_input_embeddings()
    name = next(name for name, layer in model.named_modules() if layer is table)
    whole = [len(tensor) for key, tensor in saved.items() if f"{name}." in key and key.endswith(".weight")]
    if whole:
        model.resize_token_embeddings(whole[0], mean_resizing=False)
    elif any("trainable_tokens" in key for key in saved):
        rows = max(len(table.weight), len(files.load_tokenizer(location)))
        model.resize_token_embeddings(rows, mean_resizing=False)
