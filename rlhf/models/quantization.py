"""Puts a model's linear layers in 4 bits, and refuses the quantisations that cannot be trained on."""

from importlib.util import find_spec
from typing import Any

import torch
from torch import nn
from transformers.pytorch_utils import Conv1D

from rlhf.core.errors import InputError, first_line
from rlhf.engine.device import Device, describe_device
from rlhf.models import files
from rlhf.models.four_bit import FourBitLinear

LOW_RANK_FILE = "qlora/low_rank.safetensors"
"""In the export of a quantised model: what was merged into each weight, by the layer's name in the trunk.

Quantised again, a merged weight would fall back onto the values that it came from, and lose all it learned.
It is in a folder of its own because servers read every safetensors file beside the config.
"""
FROM_4_BITS = "rlhf_from_4_bits"
"""Set in the config of a model that is or was in 4 bits, and handed down to all that is trained from it."""
BYTES_IN_4_BITS = 0.5 + 4 / 64
"""For each weight, with its share of a block's scale."""
_LEAST_CAPABILITY = (6, 0)


def is_stored_in_4_bits(location: str, config: Any) -> bool:
    """Any other quantisation is refused."""
    stored = getattr(config, "quantization_config", None)
    if not stored:
        return False
    method = stored.get("quant_method", "bitsandbytes")
    if method == "bitsandbytes" and stored.get("load_in_4bit"):
        return True
    if method == "bitsandbytes":
        cause = (
            "int8 by bitsandbytes, which this trainer refuses: int8 weights give a loss of 0.0 or NaN below "
            "compute capability 7.5 (a V100 has 7.0)"
        )
    else:
        cause = f"{method}, and only bitsandbytes' 4 bits are supported"
    raise InputError(
        f"'{location}' is quantised with {cause}. Use the 16-bit checkpoint. To save memory, set "
        "actor.lora_rank and actor.quantize: nf4."
    )


def require_bitsandbytes(device: Device | None = None) -> None:
    """By default, on the device that a run takes."""
    device = device or describe_device(_device())
    if device.capability and device.capability < _LEAST_CAPABILITY:
        raise InputError(
            f"Weights in 4 bits need compute capability 6.0 or later, which {device} lacks. Use a 16-bit "
            "checkpoint, and leave quantize out."
        )
    if not find_spec("bitsandbytes"):
        raise InputError(
            'Weights in 4 bits need bitsandbytes. Install it from the checkout: pip install ".[quantize]"'
        )
    try:
        _in_nf4(nn.Linear(64, 2, bias=False, device="meta"), torch.ones(2, 64))
    except (ImportError, OSError, RuntimeError) as error:
        raise InputError(
            f"bitsandbytes cannot run on {device}: {first_line(error)}. `python -m bitsandbytes` says more."
        ) from error


def quantizable_layers(model: Any) -> dict[str, Any]:
    """By their names in the trunk. A reward model trains its pooler."""
    head = model.get_output_embeddings()
    return {
        name: layer
        for name, layer in model.base_model.named_modules()
        if type(layer) in (nn.Linear, Conv1D) and layer is not head and "pooler" not in name
    }


def quantize(model: Any, location: str, dtype: torch.dtype) -> None:
    """The trunk's linear layers go to NF4, one at a time, and every other weight to `dtype`."""
    base = files.adapter_base(location)
    if base and (is_stored_in_4_bits(base, files.read_config(base)) or files.find(base, LOW_RANK_FILE)):
        raise InputError(
            f"The adapter '{location}' lies on a base that is or was in 4 bits, so merging it and quantising "
            "again would erase it. Start from the actor/ of the run that made it, or leave quantize out."
        )
    path, trunk = files.find(location, LOW_RANK_FILE), model.base_model
    if not path and getattr(model.config, FROM_4_BITS, False):
        raise InputError(
            f"'{location}' descends from weights in 4 bits and has no {LOW_RANK_FILE}, so quantising it "
            "would round it back to those, and erase what it has learned since. Leave quantize out, or start "
            f"from the actor/ of a QLoRA run. To accept the loss, delete {FROM_4_BITS} from its config.json."
        )
    setattr(model.config, FROM_4_BITS, True)
    with files.loading(location):
        merged = files.read_tensors(path) if path else {}
    for name in list(quantizable_layers(model)):  # by name, so that each is freed once it is replaced
        layer = trunk.get_submodule(name)
        weight = layer.weight.detach().T if isinstance(layer, Conv1D) else layer.weight.detach()
        earlier = None
        if f"{name}.up" in merged:
            earlier = merged[f"{name}.up"].float(), merged[f"{name}.down"].float()
            weight = weight.float().addmm(*earlier, alpha=-1)
        trunk.set_submodule(name, _in_nf4(layer, weight, earlier))
    for weight in model.parameters():
        if weight.is_floating_point():  # copied, so that the checkpoint's files need not stay mapped
            weight.data = weight.data.to(dtype, copy=True)


def adopt_stored_layers(model: Any, keep_4_bits: bool, dtype: torch.dtype) -> None:
    """Replaces the layers that transformers has loaded from a checkpoint in 4 bits."""
    from bitsandbytes.nn import Linear4bit

    in_trunk = set(model.base_model.modules()) - {model.get_output_embeddings()}
    for name, stored in list(model.named_modules()):
        if isinstance(stored, Linear4bit):
            is_conv1d = stored.source_cls is Conv1D
            layer = FourBitLinear(stored.weight.data, stored.weight.quant_state, stored.bias, is_conv1d)
            stays = keep_4_bits and stored in in_trunk and "pooler" not in name
            model.set_submodule(name, layer if stays else _unpacked(layer, dtype))
    model.hf_quantizer.remove_quantization_config(model)
    model.is_loaded_in_4bit = False


def _in_nf4(layer: Any, weight: torch.Tensor, earlier: Any = None) -> FourBitLinear:
    from bitsandbytes.functional import quantize_4bit

    packed, state = quantize_4bit(weight.to(_device()).contiguous(), quant_type="nf4")
    return FourBitLinear(packed, state, layer.bias, isinstance(layer, Conv1D), earlier)


def _unpacked(layer: FourBitLinear, dtype: torch.dtype) -> nn.Module:
    inputs, outputs = layer.in_features, layer.out_features
    with torch.device("meta"):
        plain = Conv1D(outputs, inputs) if layer.is_conv1d else nn.Linear(inputs, outputs)
    plain.weight, plain.bias = nn.Parameter(layer.dense().to(dtype).contiguous()), layer.bias
    return plain


def _device() -> str:
    return "cuda" if torch.cuda.is_available() else "cpu"
