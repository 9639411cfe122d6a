"""LoRA holds its frozen weights in the compute type. An export takes them from their source again."""

import logging
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from transformers.core_model_loading import revert_weight_conversion

from rlhf.core.errors import InputError
from rlhf.models import files
from rlhf.runs.tensor_files import CHUNK_ELEMENTS


class ExactWeights:
    """A source's tensor counts only if it rounds to the one that is held."""

    def __init__(self, module: Any) -> None:
        self._module, self._lost = module, 0

    def of(self, name: str, held: Tensor) -> Tensor:
        """`name` is the tensor's in a checkpoint."""
        if held.dtype == torch.float32 or not held.is_floating_point():
            return held
        for find in (self._in_files, lambda name: self._loaded_again.get(name)):
            exact = find(self._in_trunk(name))
            if exact is not None and exact.shape == held.shape:
                if exact.dtype == held.dtype:
                    return held
                pairs = zip(*(each.reshape(-1).split(CHUNK_ELEMENTS) for each in (exact, held)), strict=True)
                if all(theirs.to(held.dtype).equal(ours.cpu()) for theirs, ours in pairs):
                    return exact
        self._lost += 1
        return held

    def warn_of_losses(self) -> None:
        if self._lost:
            logging.getLogger("rlhf").warning(
                "The model that the run started from has changed or gone: %d weights are exported rounded.",
                self._lost,
            )

    def _in_trunk(self, name: str) -> str:
        return name.removeprefix(f"{self._module.transformer.base_model_prefix}.")

    def _in_files(self, name: str) -> Tensor | None:
        return files.read_tensor(*self._places[name]) if name in self._places else None

    @cached_property
    def _places(self) -> dict[str, tuple[Path, str]]:
        if location := self._module.transformer.base_model.weights_location:
            with suppress(InputError):
                return {
                    self._in_trunk(key): (path, key) for key, path in files.weight_files(location).items()
                }
        return {}

    @cached_property
    def _loaded_again(self) -> dict[str, Tensor]:
        """A whole model, for weights that no file holds as they are: those of a start that is an adapter."""
        try:
            fresh = self._module.load_in_fp32().transformer
        except InputError:
            return {}
        stored = revert_weight_conversion(fresh, fresh.state_dict())
        return {self._in_trunk(name): tensor for name, tensor in stored.items()}
