"""What a checkpoint holds around its language model, put back so that an export loads wherever it did."""

import json
import logging
import shutil
from collections.abc import Collection
from pathlib import Path
from typing import Any

from rlhf.core.errors import InputError
from rlhf.models import files
from rlhf.models.quantization import FROM_4_BITS

_PROCESSOR_FILES = ("preprocessor_config.json", "video_preprocessor_config.json", "processor_config.json")


def restore_surroundings(
    location: str, transformer: Any, names: Collection[str], folder: Path
) -> dict[str, Path]:
    """Returns the other weights that `folder` needs, each with the file that holds it.

    It gets `transformer` under `names`. That came from `location`: of Qwen3.5, it is the text model alone.
    """
    try:
        origin = files.adapter_base(location) or location
        for name in _PROCESSOR_FILES:
            if path := files.find(origin, name):
                shutil.copyfile(path, folder / name)
        if files.read_config(origin).model_type != transformer.config.model_type:
            return _wrap(origin, transformer, set(names), folder)
    except InputError as error:
        logging.getLogger("rlhf").warning("The export holds the language model alone. %s", error)
    return {}


def _wrap(origin: str, transformer: Any, ours: set[str], folder: Path) -> dict[str, Path]:
    theirs = files.weight_files(origin)
    # A head that is tied to the embeddings may be stored in one and not in the other.
    loaded = transformer.state_dict().keys()
    head = {name for name in loaded if name.startswith("lm_head.")}
    with files.loading(origin):
        whole = json.loads(files.required(origin, "config.json").read_bytes())
    if whole.get("quantization_config"):
        raise InputError(f"The rest of '{origin}' is quantised.")
    # Under other names, our weights would lie beside the untrained ones, and those would be loaded.
    if not theirs or ours - theirs.keys() - head:
        raise InputError(f"'{origin}' stores its weights in another layout.")
    whole["text_config"] |= {"vocab_size": transformer.config.vocab_size, "dtype": "float32"}
    if getattr(transformer.config, FROM_4_BITS, False):
        whole["text_config"][FROM_4_BITS] = True
    whole.pop("torch_dtype", None)
    (folder / "config.json").write_text(json.dumps(whole | {"dtype": "float32"}, indent=2))
    return {name: theirs[name] for name in sorted(theirs.keys() - ours - loaded)}
