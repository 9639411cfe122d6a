"""An adapter that was trained on top of another becomes one with it, since PEFT loads no chain of them."""

import json
import math
import re
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file
from torch import Tensor
from torch.nn.functional import pad

from rlhf.core.errors import InputError
from rlhf.models import files
from rlhf.models.lora import ADAPTER_FILE

_CONFIG = "adapter_config.json"
_FACTOR = re.compile(r"base_model\.model\.(.*)\.lora_[AB]\.weight")
_NOT_PLAIN = ("alpha_pattern", "target_parameters", "layer_replication", "alora_invocation_tokens")
_WHOLE_WEIGHTS = ("modules_to_save", "trainable_token_indices")


class CannotStack(InputError):
    pass


def stack_on(start: str, folder: Path) -> None:
    """Makes the adapter in `folder` one for the base of `start`. Its rank is the sum of the two."""
    try:
        lower, upper = both = _Adapter(start), _Adapter(str(folder))
    except InputError as error:  # it has gone since the run began
        raise CannotStack(str(error)) from error
    clashes = lower.whole and upper.whole and lower.whole_layout != upper.whole_layout
    if clashes or not (lower.is_plain and upper.is_plain):
        raise CannotStack(
            f"The run began from the adapter '{start}', and only plain LoRA on linear layers can be joined "
            "with another. Export the whole model."
        )
    rank, layers = lower.rank + upper.rank, sorted(lower.layers | upper.layers)
    tensors = lower.whole | upper.whole
    for layer in layers:
        downs, ups = zip(*(each.factors(layer) for each in both if layer in each.layers), strict=True)
        down, up = torch.cat(downs), torch.cat(ups, dim=1)
        tensors[_name(layer, "A")] = pad(down, (0, 0, 0, rank - len(down)))
        tensors[_name(layer, "B")] = pad(up, (0, rank - len(down)))
    base, revision = files.name_and_revision(str(files.adapter_base(start)))
    config = upper.config | {"r": rank, "lora_alpha": rank, "target_modules": layers}
    config |= {"base_model_name_or_path": base, "revision": revision}
    if not upper.whole:
        config |= {key: lower.config.get(key) for key in (*_WHOLE_WEIGHTS, "ensure_weight_tying")}
        config["bias"] = lower.config.get("bias", "none")
    save_file(tensors, folder / ADAPTER_FILE, metadata={"format": "pt"})
    (folder / _CONFIG).write_text(json.dumps(config, indent=2))


class _Adapter:
    def __init__(self, location: str) -> None:
        path = files.find(location, ADAPTER_FILE, "adapter_model.bin")
        with files.loading(location):
            self.config = json.loads(files.required(location, _CONFIG).read_bytes())
            stored = files.read_tensors(path or files.required(location, ADAPTER_FILE))
        self._tensors = {name: tensor.to(torch.float32, copy=True) for name, tensor in stored.items()}
        self.layers = {found[1] for found in map(_FACTOR.fullmatch, stored) if found}
        self.whole = {name: tensor for name, tensor in self._tensors.items() if not _FACTOR.fullmatch(name)}
        """Weights that it replaces, such as the embeddings of added tokens."""

    @property
    def is_plain(self) -> bool:
        config = self.config
        changes_its_base = str(config.get("init_lora_weights")).startswith(
            ("pissa", "olora", "loftq", "corda")
        )
        has_more = any(map(config.get, _NOT_PLAIN)) or any(".lora_" in name for name in self.whole)
        return config.get("peft_type") == "LORA" and not has_more and not changes_its_base

    @property
    def whole_layout(self) -> list[Any]:
        return [sorted(self.whole), *map(self.config.get, _WHOLE_WEIGHTS)]

    @property
    def rank(self) -> int:
        return max(len(self._tensors[_name(layer, "A")]) for layer in self.layers)

    def factors(self, layer: str) -> tuple[Tensor, Tensor]:
        """With the scale in the second."""
        down, up = (self._tensors[_name(layer, side)] for side in "AB")
        divisor = math.sqrt(len(down)) if self.config.get("use_rslora") else len(down)
        return down, up * (self.config["lora_alpha"] / divisor)


def _name(layer: str, side: str) -> str:
    return f"base_model.model.{layer}.lora_{side}.weight"
