"""What a checkpoint holds around its language model, put back so that an export loads wherever it did."""

import json
import logging
import shutil
from pathlib import Path
from typing import Any

from safetensors import safe_open
from safetensors.torch import load_file, save_file
from torch import Tensor

from rlhf.core.errors import InputError
from rlhf.models import files

_WEIGHTS, _INDEX = "model.safetensors", "model.safetensors.index.json"
_PROCESSOR_FILES = ("preprocessor_config.json", "video_preprocessor_config.json", "processor_config.json")


def restore_surroundings(location: str, transformer: Any, folder: Path) -> None:
    """`folder` holds `transformer`, which came from `location`. Of Qwen3.5, that is the text model alone."""
    try:
        origin = files.adapter_base(location) or location
        if files.read_config(origin).model_type != transformer.config.model_type:
            _wrap(origin, transformer, folder)
        for name in _PROCESSOR_FILES:
            if path := files.find(origin, name):
                shutil.copyfile(path, folder / name)
    except InputError as error:
        logging.getLogger("rlhf").warning("The export holds the language model alone. %s", error)


def _wrap(origin: str, transformer: Any, folder: Path) -> None:
    theirs, ours = _weight_files(origin), _weight_files(str(folder))
    # A head that is tied to the embeddings may be stored in one and not in the other.
    loaded = transformer.state_dict().keys()
    head = {name for name in loaded if name.startswith("lm_head.")}
    # Under other names, our weights would lie beside the untrained ones, and those would be loaded.
    if not theirs or ours.keys() - theirs.keys() - head:
        raise InputError(f"'{origin}' stores its weights in another layout, or not as safetensors.")
    with files.loading(origin):
        whole = json.loads(_required(origin, "config.json").read_bytes())
        rest = {name: _read(theirs[name], name) for name in theirs.keys() - ours.keys() - loaded}
    last, joined = max(ours.values()), folder / "joined"
    save_file(load_file(last) | rest, joined, metadata={"format": "pt"})
    joined.replace(last)
    if (folder / _INDEX).exists():
        index = json.loads((folder / _INDEX).read_bytes())
        index["weight_map"] |= dict.fromkeys(rest, last.name)
        (folder / _INDEX).write_text(json.dumps(index, indent=2))
    whole["text_config"] |= {"vocab_size": transformer.config.vocab_size, "dtype": "float32"}
    whole.pop("torch_dtype", None)
    (folder / "config.json").write_text(json.dumps(whole))


def _weight_files(location: str) -> dict[str, Path]:
    """The file that holds each tensor."""
    path = files.find(location, _WEIGHTS, _INDEX)
    if path is None:
        return {}
    with files.loading(location):
        if path.name == _WEIGHTS:
            with safe_open(path, "pt") as stored:
                return dict.fromkeys(stored.keys(), path)
        shards = json.loads(path.read_bytes())["weight_map"]
    paths = {shard: _required(location, shard) for shard in set(shards.values())}
    return {name: paths[shard] for name, shard in shards.items()}


def _required(location: str, name: str) -> Path:
    if path := files.find(location, name):
        return path
    raise InputError(f"'{location}' no longer has {name}.")


def _read(path: Path, name: str) -> Tensor:
    with safe_open(path, "pt") as stored:
        return stored.get_tensor(name)
