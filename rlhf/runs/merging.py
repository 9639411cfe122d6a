"""Writes a transformer's weights as they come: in one type, with LoRA merged, under a checkpoint's names."""

import re
from collections import Counter
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file
from torch import Tensor
from transformers.core_model_loading import revert_weight_conversion

from rlhf.models import files
from rlhf.models.four_bit import four_bit_layers
from rlhf.models.lora import is_merged, low_rank_changes, token_rows, without_adapters
from rlhf.models.quantization import LOW_RANK_FILE
from rlhf.runs.exact_weights import ExactWeights
from rlhf.runs.surroundings import restore_surroundings
from rlhf.runs.tensor_files import OpenSink


class MergedWeights:
    """It holds one tensor at a time, or those of one layer that a checkpoint stores in another form."""

    def __init__(
        self, module: Any, adapters: dict[str, Tensor], folder: Path, dtype: torch.dtype, open_sink: OpenSink
    ) -> None:
        """`folder` has the config by now. Tensors go by their names in `module.transformer`."""
        self._transformer = transformer = module.transformer
        self._folder, self._changes = folder, low_rank_changes(transformer, adapters)
        self._four_bit = {
            without_adapters(f"{name}.weight"): layer for name, layer in four_bit_layers(transformer).items()
        }
        # A quantised model is exported as it trained, and owes nothing to its source.
        self._exact = ExactWeights(module) if dtype == torch.float32 and not self._four_bit else None
        saved = transformer.state_dict().keys()
        self._buffers = {name: buffer for name, buffer in transformer.named_buffers() if name in saved}
        self._layout = self._plain_layout(dtype)
        stored = revert_weight_conversion(transformer, dict(self._layout))
        # What is only renamed comes back as the same object.
        stored_names = {id(like): name for name, like in stored.items()}
        self._renamed = {name: stored_names.get(id(like)) for name, like in self._layout.items()}
        self._rows = {
            self._renamed[f"{layer}.weight"]: rows
            for layer, rows in token_rows(transformer, adapters).items()
        }
        self._group_sizes = Counter(_layer_of(name) for name, renamed in self._renamed.items() if not renamed)
        self._groups: dict[str, dict[str, Tensor]] = {}
        location = getattr(module, "location", None)
        self._around = restore_surroundings(location, transformer, stored, folder) if location else {}
        stored |= {name: files.read_tensor(path, name).to("meta") for name, path in self._around.items()}
        self._files = open_sink(folder, stored)

    def put(self, name: str, tensor: Tensor) -> None:
        name = without_adapters(name)
        if name in self._four_bit:
            tensor = self._four_bit[name].dense(self._changes.get(name))
        elif name not in self._layout:  # a quantised layer's other parts
            return
        if self._renamed[name]:
            self._write({name: tensor})
            return
        group = self._groups.setdefault(_layer_of(name), {})
        group[name] = tensor
        if len(group) == self._group_sizes[_layer_of(name)]:
            self._write(self._groups.pop(_layer_of(name)))

    def finish(self) -> None:
        """Once every parameter but the adapters has been put."""
        for name, buffer in self._buffers.items():
            self.put(name, buffer)
        for name, path in self._around.items():
            self._files.put(name, files.read_tensor(path, name))
        assert not self._files.missing, list(self._files.missing)
        if self._exact:
            self._exact.warn_of_losses()
        if self._four_bit:
            self._save_low_rank()

    def _plain_layout(self, floating: torch.dtype) -> dict[str, Tensor]:
        layout, tensors = {}, dict(self._transformer.named_parameters()) | self._buffers
        for own_name, tensor in tensors.items():
            name = without_adapters(own_name)
            layer, _, part = name.rpartition(".")
            shape, dtype = getattr(tensor, "ds_shape", tensor.shape), tensor.dtype  # ZeRO-3 has emptied it
            if name in self._four_bit:
                shape, dtype = self._four_bit[name].dense_shape, torch.float32
            elif is_merged(name) or (f"{layer}.weight" in self._four_bit and part != "bias"):
                continue
            layout[name] = torch.empty(
                shape, dtype=floating if dtype.is_floating_point else dtype, device="meta"
            )
        return layout

    def _write(self, held: dict[str, Tensor]) -> None:
        """A conversion only moves elements, so the changes can follow the weights through it."""
        adapted = {name for name in held if name in self._changes and name not in self._four_bit}
        changes = {}
        for name, tensor in held.items() if adapted else ():
            changes[name] = (
                torch.matmul(*self._changes[name]) if name in adapted else torch.zeros(tensor.shape)
            )
        changes = self._as_stored(changes)
        for name, tensor in self._as_stored(held).items():
            exact = self._exact.of(name, tensor) if self._exact else tensor
            if name in self._rows:
                exact = exact.to("cpu", torch.float32, copy=True).index_copy_(0, *self._rows[name])
            self._files.put(name, changes.pop(name).add_(exact.cpu()) if adapted else exact)

    def _as_stored(self, tensors: dict[str, Tensor]) -> dict[str, Tensor]:
        renamed = {self._renamed[name] or "": tensor for name, tensor in tensors.items()}
        return revert_weight_conversion(self._transformer, tensors) if "" in renamed else renamed

    def _save_low_rank(self) -> None:
        trunk_names = {layer: name for name, layer in four_bit_layers(self._transformer.base_model).items()}
        tensors = {}
        for name, layer in self._four_bit.items():
            if factors := layer.low_rank(self._changes.get(name)):
                prefix = without_adapters(trunk_names[layer])
                tensors[f"{prefix}.up"], tensors[f"{prefix}.down"] = factors
        path = self._folder / LOW_RANK_FILE
        path.parent.mkdir()
        save_file(tensors, path, metadata={"format": "pt"})
        path.chmod(path.parent.stat().st_mode & 0o666)  # safetensors ignores the umask


def _layer_of(name: str) -> str:
    """Tensors that a checkpoint stores together lie in one numbered layer."""
    numbered = re.match(r".*?\.\d+\.", name)
    return numbered[0] if numbered else ""
