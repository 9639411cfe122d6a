"""Writes a learner as a plain Hugging Face folder, in fp32 and with LoRA merged, or as its adapters alone."""

import json
import logging
from collections.abc import Iterable, Iterator
from itertools import chain
from pathlib import Path
from typing import Any
from unittest.mock import patch

import torch
from safetensors.torch import save_file
from torch import Tensor

from rlhf.core.errors import InputError
from rlhf.engine.base import WEIGHT, Learner
from rlhf.engine.ranks import Ranks
from rlhf.models.lora import has_adapters, merge_adapters, save_adapters
from rlhf.models.value import HEAD_FILE
from rlhf.rollout.content import Vocabulary
from rlhf.runs.storage import replacing_folder
from rlhf.runs.surroundings import restore_surroundings


def export(model: Learner, vocabulary: Vocabulary, folder: Path, ranks: Ranks) -> None:
    """Collective."""
    tensors = _on_main(chain(_trained(model), model.frozen_tensors()), ranks)
    ranks.on_main(lambda: _write(model.module, tensors, vocabulary, folder))


def can_export_adapter(model: Learner) -> bool:
    return bool(model.module.adapter_base) and has_adapters(model.module)


def export_adapter(model: Learner, vocabulary: Vocabulary, folder: Path, ranks: Ranks) -> None:
    """A PEFT folder that names the model it adapts. Collective."""
    if not can_export_adapter(model):
        raise InputError(
            "An adapter needs a run with LoRA on a plain text model: not on another adapter, a part of a "
            "multimodal model, or a model with code of its own. Export the whole model."
        )
    module, tensors = model.module, _on_main(_trained(model), ranks)

    def write() -> None:
        head, adapters = _under("head.", tensors), _under("transformer.", tensors)
        with replacing_folder(folder) as draft:
            save_adapters(
                module.transformer, adapters, module.adapter_base, None if head else "CAUSAL_LM", draft
            )
            vocabulary.tokenizer.save_pretrained(draft)
            if head:
                save_file(head, draft / HEAD_FILE)

    ranks.on_main(write)


def _trained(model: Learner) -> Iterator[tuple[str, Tensor]]:
    return ((name, model.read(name, WEIGHT)) for name in model.shapes)


def _on_main(tensors: Iterable[tuple[str, Tensor]], ranks: Ranks) -> dict[str, Tensor]:
    return {name: tensor.to("cpu", copy=True) for name, tensor in tensors if ranks.is_main}


def _write(module: Any, tensors: dict[str, Tensor], vocabulary: Vocabulary, folder: Path) -> None:
    _undo_rounding(module, tensors)
    merge_adapters(module, tensors)
    transformer = module.transformer
    buffers = dict(transformer.named_buffers())
    state = {name: buffers[name].cpu() for name in transformer.state_dict() if name in buffers}
    state |= _under("transformer.", tensors)
    with replacing_folder(folder) as draft:
        # Only to look for a wrapper, of which there is none, transformers would import DeepSpeed.
        with patch("transformers.modeling_utils.unwrap_model", lambda model: model):
            transformer.save_pretrained(draft, state_dict=state)
        vocabulary.tokenizer.save_pretrained(draft)
        if head := _under("head.", tensors):
            save_file(head, draft / HEAD_FILE)
        if location := getattr(module, "location", None):
            restore_surroundings(location, transformer, draft)
        # save_pretrained records the compute type, which would round these weights on loading.
        _amend(draft / "config.json", dtype="float32")
        if len(vocabulary.end_ids) > 1 and (draft / "generation_config.json").exists():
            _amend(
                draft / "generation_config.json", eos_token_id=vocabulary.end_ids, _from_model_config=False
            )


def _undo_rounding(module: Any, tensors: dict[str, Tensor]) -> None:
    """LoRA holds its frozen weights in the compute type. The export takes them from their source again."""
    rounded = [name for name, tensor in tensors.items() if tensor.dtype != torch.float32]
    try:
        source = module.load_in_fp32().state_dict() if rounded else {}
    except InputError:
        source = {}
    lost = 0
    for name in rounded:
        held, exact = tensors[name], source.get(name.replace(".base_layer", ""))
        if exact is None or not exact.to(held.dtype).equal(held):
            exact, lost = held, lost + 1
        tensors[name] = exact.float()
    if lost:
        logging.getLogger("rlhf").warning(
            "The model that the run started from has changed or gone: %d weights are exported rounded.", lost
        )


def _amend(path: Path, **changes: Any) -> None:
    path.write_text(json.dumps(json.loads(path.read_text()) | changes, indent=2))


def _under(prefix: str, tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    return {name.removeprefix(prefix): tensor for name, tensor in tensors.items() if name.startswith(prefix)}
