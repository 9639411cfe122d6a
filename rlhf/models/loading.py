"""Loads a transformer strictly: a weight that the checkpoint lacks is an error, never a random one."""

import warnings
from collections.abc import Collection, Iterable
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from rlhf.core.errors import InputError
from rlhf.models import files
from rlhf.models.attention import PACKED, supports_packing
from rlhf.models.mapping import draw_in_fp32, load_mapped
from rlhf.models.quantization import (
    FROM_4_BITS,
    LOW_RANK_FILE,
    adopt_stored_layers,
    is_stored_in_4_bits,
    quantize,
    require_bitsandbytes,
)


@dataclass(frozen=True)
class LoadOptions:
    dtype: torch.dtype = torch.float32
    fast_path: bool = True
    quantize: bool = False
    """Put the trunk's linear layers in NF4. Those of a checkpoint in 4 bits stay as they are either way."""
    mapped_for: torch.dtype | None = None
    """The compute type of an engine that converts each weight itself, so that it may stay as it is stored."""


def load_transformer(auto_class: Any, location: str, options: LoadOptions) -> Any:
    """In eval mode, which is what turns dropout off. An adapter comes merged into its base."""
    base = files.adapter_base(location)
    if base is not None:
        return _load_adapted(auto_class, location, base, options)

    def load(dtype: torch.dtype) -> Any:
        return from_pretrained(
            auto_class, location, files.read_config(location), replace(options, dtype=dtype)
        )

    return load_mapped(load, location, options.dtype, options.mapped_for)


def from_pretrained(
    model_class: Any,
    location: str,
    config: Any,
    options: LoadOptions,
    state_dict: dict[str, Tensor] | None = None,
    supplied: Collection[str] = (),
    keep_4_bits: bool = True,
) -> Any:
    """`supplied` names the weights that will come from elsewhere."""
    in_4_bits = state_dict is None and is_stored_in_4_bits(location, config)
    if in_4_bits or options.quantize:
        require_bitsandbytes()
    was_in_4_bits = getattr(config, "quantization_config", None) or files.find(location, LOW_RANK_FILE)
    quantizes = options.quantize and not in_4_bits
    packs = options.fast_path and supports_packing(config) and not files.runs_own_code(config)
    source = files.source(location)
    if state_dict is not None:
        source = {"pretrained_model_name_or_path": None, "state_dict": state_dict}
        vars(config).pop("quantization_config", None)
    if in_4_bits:
        source["device_map"] = {"": "cpu"}  # the engine places it
        if supplied:  # a new head is not in 4 bits
            skipped = config.quantization_config.get("llm_int8_skip_modules") or ["lm_head"]
            heads = [name.rpartition(".")[0] for name in supplied]
            config.quantization_config["llm_int8_skip_modules"] = [*skipped, *heads]
    random_state = torch.get_rng_state()
    with files.loading(location):
        model, report = model_class.from_pretrained(
            source.pop("pretrained_model_name_or_path"),
            config=config,
            dtype="auto"
            if quantizes
            else options.dtype,  # in their own type the files are mapped, not copied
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
    if was_in_4_bits:
        setattr(model.config, FROM_4_BITS, True)
    if options.mapped_for and options.dtype != torch.float32 and not quantizes:
        drawn = {*report["missing_keys"], *(key for key, *_ in report["mismatched_keys"])}
        draw_in_fp32(model, drawn, random_state)
    if in_4_bits:
        adopt_stored_layers(model, keep_4_bits, options.dtype)
    elif quantizes:
        quantize(model, location, options.dtype)
    model.base_model.weights_location = location if state_dict is None else None  # for an exact export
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
        exact = replace(options, dtype=torch.float32, quantize=False)
        heads = [name for name in supplied if ".lora_" not in name]
        model = from_pretrained(auto_class, base, config, exact, supplied=heads, keep_4_bits=False)
    except InputError as error:
        raise InputError(f"Cannot load the adapter '{location}' on its base: {error}") from error
    with files.loading(location), warnings.catch_warnings(action="ignore"):
        _make_room_for_added_tokens(model, location, saved)
        name, revision = files.name_and_revision(location)
        adapted = PeftModel.from_pretrained(model, name, revision=revision, torch_device="cpu")
        expected = get_peft_model_state_dict(adapted, save_embedding_layers=False)
        refuse(location, "lacks the weights", set(expected) - set(saved))
        merged = adapted.merge_and_unload()
    merged.requires_grad_(True).base_model.weights_location = None
    if options.quantize:
        require_bitsandbytes()
        quantize(merged, location, options.dtype)
    else:
        for weight in merged.parameters():  # not the buffers: RoPE's frequencies stay in fp32
            weight.data = weight.data.to(options.dtype)
    return merged.eval()


def _make_room_for_added_tokens(model: Any, location: str, saved: dict[str, Tensor]) -> None:
    table = model.get_input_embeddings()
    name = next(name for name, layer in model.named_modules() if layer is table)
    whole = [len(tensor) for key, tensor in saved.items() if f"{name}." in key and key.endswith(".weight")]
    if whole:
        model.resize_token_embeddings(whole[0], mean_resizing=False)
    elif any("trainable_tokens" in key for key in saved):
        rows = max(len(table.weight), len(files.load_tokenizer(location)))
        model.resize_token_embeddings(rows, mean_resizing=False)
