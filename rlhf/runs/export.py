"""Writes a learner as a plain Hugging Face folder, in fp32 and with LoRA merged, or as its adapters alone."""

import copy
import json
import logging
import shutil
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from itertools import chain
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file
from torch import Tensor
from transformers.dynamic_module_utils import custom_object_save

from rlhf.core.errors import InputError
from rlhf.engine.base import WEIGHT, Learner
from rlhf.engine.ranks import Ranks
from rlhf.models.four_bit import four_bit_layers
from rlhf.models.lora import ADAPTER_FILE, has_adapters, is_merged, save_adapters, saved_name
from rlhf.models.value import HEAD_FILE
from rlhf.rollout.content import Vocabulary
from rlhf.runs.merging import MergedWeights
from rlhf.runs.stacking import CannotStack, stack_on
from rlhf.runs.storage import draft_of, replace_file, replacing_folder, writing
from rlhf.runs.tensor_files import OpenSink, TensorFiles

_ADAPTER_FOLDER, _BARE_ADAPTER = "adapter", "lora_weights.safetensors"
NO_ADAPTER_FILE = "no_adapter.txt"
"""In the folder of a LoRA run that can have no adapter/. It says why."""
_NOT_A_PLAIN_MODEL = (
    "An adapter needs a run with LoRA on a plain text model: not on a part of a multimodal model, or on a "
    "model with code of its own. Export the whole model."
)


def export(
    model: Learner,
    vocabulary: Vocabulary,
    folder: Path,
    ranks: Ranks,
    dtype: torch.dtype = torch.float32,
    open_sink: OpenSink = TensorFiles.of_model,
) -> None:
    """Each tensor is gathered, written and dropped before the next. Collective."""
    adapters = _under("transformer.", _on_main(model, filter(is_merged, model.shapes), ranks))
    trained = ((name, model.read(name, WEIGHT)) for name in model.shapes if not is_merged(name))
    with ExitStack() as stack:
        put: Any = None

        def begin() -> None:
            nonlocal put
            put = stack.enter_context(
                _whole_model(model.module, adapters, vocabulary, folder, dtype, open_sink)
            )

        ranks.on_main(begin)
        for name, tensor in chain(trained, model.frozen_tensors()):
            ranks.together(partial(put, name, tensor) if ranks.is_main else lambda: None)
        ranks.on_main(stack.close)


def can_export_adapter(model: Learner) -> bool:
    return bool(model.module.adapter_base) and has_adapters(model.module)


def export_adapter(model: Learner, vocabulary: Vocabulary, folder: Path, ranks: Ranks) -> None:
    """A PEFT folder that names the model it adapts. Collective."""
    if not can_export_adapter(model):
        raise InputError(_NOT_A_PLAIN_MODEL)
    if model.module.starts_from_adapter and four_bit_layers(model.module):
        raise CannotStack(
            f"The run merged the adapter '{model.module.adapter_base}' into its base and then quantised "
            "that, so no adapter for that base gives the trained model. Export the whole model."
        )
    module, tensors = model.module, _on_main(model, model.shapes, ranks)

    def write() -> None:
        head, adapters = _under("head.", tensors), _under("transformer.", tensors)
        with replacing_folder(folder) as draft:
            save_adapters(
                module.transformer, adapters, module.adapter_base, None if head else "CAUSAL_LM", draft
            )
            if module.starts_from_adapter:
                stack_on(module.adapter_base, draft)
            vocabulary.tokenizer.save_pretrained(draft)
            if head:
                save_file(head, draft / HEAD_FILE)

    ranks.on_main(write)


def write_bare_adapter(actor: Learner, folder: Path, ranks: Ranks) -> None:
    """For a server that holds the starting weights already, whatever those came from. Collective."""
    adapters = _under("transformer.", _on_main(actor, actor.shapes, ranks))

    def write() -> None:
        with replacing_folder(folder) as draft:
            save_adapters(actor.module.transformer, adapters, "start", "CAUSAL_LM", draft)

    ranks.on_main(write)


def store_actors_adapter(actor: Learner, vocabulary: Vocabulary, run: Path, ranks: Ranks) -> None:
    """If it has one. Unless adapter/ holds just these tensors, they are kept for `rlhf eval`. Collective."""
    if not has_adapters(actor.module):
        return
    obstacle = None if can_export_adapter(actor) else _NOT_A_PLAIN_MODEL
    if not obstacle:
        try:
            export_adapter(actor, vocabulary, run / _ADAPTER_FOLDER, ranks)
        except CannotStack as error:
            obstacle = str(error)
    ranks.on_main(partial(_record_obstacle, run, obstacle))
    if obstacle or actor.module.starts_from_adapter:
        tensors = {saved_name(name): each for name, each in _on_main(actor, actor.shapes, ranks).items()}
        ranks.on_main(partial(_replace_tensors, run / _BARE_ADAPTER, tensors))


def stored_adapter(run: Path) -> Path | None:
    """The tensors that the run's actor/ has merged, under their `saved_name`."""
    return next(filter(Path.is_file, (run / _BARE_ADAPTER, run / _ADAPTER_FOLDER / ADAPTER_FILE)), None)


def _record_obstacle(run: Path, obstacle: str | None) -> None:
    """What an earlier ending of the run has left is no longer true."""
    if obstacle:
        shutil.rmtree(run / _ADAPTER_FOLDER, ignore_errors=True)
        replace_file(run / NO_ADAPTER_FILE, obstacle + "\n")
        logging.getLogger("rlhf").warning("adapter/ is left out. %s", obstacle)
    else:
        (run / NO_ADAPTER_FILE).unlink(missing_ok=True)


def _replace_tensors(path: Path, tensors: dict[str, Tensor]) -> None:
    with writing(path):
        file = TensorFiles({draft_of(path): tensors})
        for name, tensor in tensors.items():
            file.put(name, tensor)
        draft_of(path).replace(path)


def _on_main(model: Learner, names: Iterable[str], ranks: Ranks) -> dict[str, Tensor]:
    tensors = ((name, model.read(name, WEIGHT)) for name in names)
    return {name: tensor.to("cpu", copy=True) for name, tensor in tensors if ranks.is_main}


@contextmanager
def _whole_model(
    module: Any,
    adapters: dict[str, Tensor],
    vocabulary: Vocabulary,
    folder: Path,
    dtype: torch.dtype,
    open_sink: OpenSink,
) -> Iterator[Callable[[str, Tensor], None]]:
    """Gives a function that takes each of the module's parameters, but for its adapters."""
    head: dict[str, Tensor] = {}
    with replacing_folder(folder) as draft:
        _save_configs(module.transformer, vocabulary, draft, dtype)
        weights = MergedWeights(module, adapters, draft, dtype, open_sink)

        def put(name: str, tensor: Tensor) -> None:
            if name.startswith("head."):
                head[name.removeprefix("head.")] = tensor.to("cpu", copy=True)
                return
            with writing(folder):  # here, so that the other ranks hear of a full disk
                weights.put(name.removeprefix("transformer."), tensor)

        yield put
        weights.finish()
        if head:
            save_file(head, draft / HEAD_FILE)


def _save_configs(transformer: Any, vocabulary: Vocabulary, folder: Path, dtype: torch.dtype) -> None:
    """All that save_pretrained writes beside the weights, and the tokenizer."""
    config = copy.deepcopy(transformer.config)
    # With the compute type in it, these weights would be rounded on loading.
    config.dtype, config.architectures = str(dtype).removeprefix("torch."), [type(transformer).__name__]
    if transformer.is_remote_code():
        custom_object_save(transformer, folder, config=config)
    config.save_pretrained(folder)
    vocabulary.tokenizer.save_pretrained(folder)
    if transformer.can_generate():
        transformer.generation_config.save_pretrained(folder)
        if len(vocabulary.end_ids) > 1:
            path = folder / "generation_config.json"
            ends = {"eos_token_id": vocabulary.end_ids, "_from_model_config": False}
            path.write_text(json.dumps(json.loads(path.read_text()) | ends, indent=2))


def _under(prefix: str, tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    return {name.removeprefix(prefix): tensor for name, tensor in tensors.items() if name.startswith(prefix)}
