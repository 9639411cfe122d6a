"""What a model's folder or hub repository holds, found out without loading its weights."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from pathlib import Path
from typing import Any

import torch
from huggingface_hub import try_to_load_from_cache
from safetensors import safe_open
from safetensors.torch import load_file
from torch import Tensor
from transformers import (
    AutoConfig,
    AutoModel,
    AutoModelForCausalLM,
    AutoModelForSequenceClassification,
    AutoTokenizer,
)
from transformers.utils import cached_file

from rlhf.config.yaml_file import relocation_of
from rlhf.core.errors import InputError, first_line

trust_remote_code = ContextVar("trust_remote_code", default=False)
"""A command sets this from its config, before it opens any model."""


def source(location: str) -> dict[str, Any]:
    """For `from_pretrained`. Left to itself, transformers would stop to ask whether to run a model's code."""
    name, revision = name_and_revision(location)
    trusted = trust_remote_code.get()
    return {"pretrained_model_name_or_path": name, "revision": revision, "trust_remote_code": trusted}


def name_and_revision(location: str) -> tuple[str, str | None]:
    name, _, revision = location.partition("@")
    return (name, revision) if revision and not Path(location).exists() else (location, None)


def runs_own_code(config: Any) -> bool:
    return trust_remote_code.get() and bool(getattr(config, "auto_map", None))


def trunk_class(config: Any) -> Any:
    """What to load for a model's `base_model`. A model's own code may offer it only under a head."""
    offered = config.auto_map if runs_own_code(config) else {}
    classes = (AutoModel, AutoModelForCausalLM, AutoModelForSequenceClassification)
    return next((auto_class for auto_class in classes if auto_class.__name__ in offered), AutoModel)


def from_config(auto_class: Any, config: Any, **settings: Any) -> Any:
    return auto_class.from_config(config, trust_remote_code=trust_remote_code.get(), **settings)


@contextmanager
def loading(location: str) -> Iterator[None]:
    """Libraries raise a dozen types for a model that cannot be read. The user needs one message."""
    try:
        yield
    except (InputError, MemoryError):
        raise
    except Exception as error:
        _name_untrusted_code(location, error)
        raise InputError(
            f"Cannot load the model '{location}': {first_line(error).rstrip('.')}. Give a hub id "
            "that you can reach, or a complete folder written by save_pretrained."
        ) from error


def _name_untrusted_code(location: str, error: Exception) -> None:
    if "trust_remote_code" in str(error) and not trust_remote_code.get():
        raise InputError(
            f"'{location}' comes with Python code of its own, which loading it would run. If you have read "
            "that code and trust it, set trust_remote_code: true."
        ) from None


def find(location: str, *names: str) -> Path | None:
    """The first of these files that the model has."""
    is_folder = Path(location).is_dir()
    if not is_folder and (location.startswith((".", "/", "~")) or Path(location).exists()):
        raise InputError(f"The model '{location}' is not a folder. Give a model's folder, or a hub id.")
    for name in names:
        with loading(location):
            path = Path(location, name) if is_folder else _download(location, name)
        if path and path.is_file():
            return path
    return None


def is_local(location: str, *names: str) -> bool:
    """Whether `find` has nothing to download: the model is a folder, or the hub's cache has such a file."""
    if Path(location).is_dir():
        return True
    repository, revision = name_and_revision(location)
    with loading(location):
        return any(isinstance(try_to_load_from_cache(repository, n, revision=revision), str) for n in names)


def required(location: str, name: str) -> Path:
    if path := find(location, name):
        return path
    raise InputError(f"'{location}' no longer has {name}.")


def _download(location: str, name: str) -> Path | None:
    repository, revision = name_and_revision(location)
    path = cached_file(
        repository,
        name,
        revision=revision,
        _raise_exceptions_for_missing_entries=False,
        _raise_exceptions_for_connection_errors=False,
    )
    return Path(path) if path else None


def adapter_base(location: str) -> str | None:
    """If `location` is a peft adapter, the model it adapts."""
    path = find(location, "adapter_config.json")
    if path is None:
        return None
    with loading(location):
        settings = json.loads(path.read_bytes())
    base, revision = settings.get("base_model_name_or_path"), settings.get("revision")
    if not base or base == location:
        raise InputError(
            f"The adapter '{location}' names no base model. Set base_model_name_or_path in {path}."
        )
    if Path(location).is_dir():  # it may be a run's adapter/, with its base in the same folder
        base = relocation_of(path.parent.parent).locate("model", str(base))
    return f"{base}@{revision}" if revision and not Path(base).exists() else str(base)


def takes_adapters(location: str) -> bool:
    """Whether plain transformers loads from there the very model that is trained here."""
    config = read_config(location)
    return config.get_text_config() is config and not adapter_base(location) and not runs_own_code(config)


def read_config(location: str) -> Any:
    with loading(location):
        return AutoConfig.from_pretrained(**source(adapter_base(location) or location))


def read_tensors(path: Path) -> dict[str, Tensor]:
    if path.suffix == ".safetensors":
        return load_file(path)
    try:
        return torch.load(path, map_location="cpu", weights_only=True, mmap=_is_zip(path))
    except Exception as error:
        raise InputError(
            f"{path} is damaged, or holds more than tensors and so is not safe to load. Save it again "
            "as a plain state dict, or as safetensors."
        ) from error


def weight_files(location: str) -> dict[str, Path]:
    """The file that holds each tensor. Empty if they cannot be read one at a time."""
    whole = ("model.safetensors", "pytorch_model.bin")
    path = find(location, *(name + end for name in whole for end in ("", ".index.json")))
    if path is None:
        return {}
    with loading(location):
        paths = [path]
        if path.suffix == ".json":
            shards = set(json.loads(path.read_bytes())["weight_map"].values())
            paths = [required(location, shard) for shard in shards]
        if not all(path.suffix == ".safetensors" or _is_zip(path) for path in paths):
            return {}
        return {name: path for path in paths for name in read_tensors(path)}


def read_tensor(path: Path, name: str) -> Tensor:
    """Mapped from the file: it takes memory only where it is read, and only while it is kept."""
    if path.suffix != ".safetensors":
        return read_tensors(path)[name]
    with safe_open(path, "pt") as stored:
        return stored.get_tensor(name)


def _is_zip(path: Path) -> bool:
    with path.open("rb") as file:
        return file.read(2) == b"PK"


def context_length(config: Any) -> int | None:
    return getattr(config.get_text_config(), "max_position_embeddings", None)


def load_tokenizer(location: str, special_tokens: list[str] | None = None) -> Any:
    """A folder with no complete tokenizer borrows its base model's, or the one `_name_or_path` names."""
    candidates = [location]
    complete = find(location, "tokenizer_config.json", "tokenizer.json")
    if not complete and (origin := _origin(location)):
        candidates.insert(0, origin)
    for candidate in candidates:
        try:
            settings = _bare_vocabulary_settings(location) if candidate == location and not complete else {}
            tokenizer = AutoTokenizer.from_pretrained(**source(candidate), **settings)
        except Exception as error:  # the next candidate may do
            _name_untrusted_code(candidate, error)
            continue
        # From a config alone, transformers builds a tokenizer that knows only its special tokens.
        if len(tokenizer) > len(tokenizer.all_special_ids) + 1:
            tokenizer.add_tokens(special_tokens or [], special_tokens=True)
            return tokenizer
    read_config(location)
    raise InputError(
        f"Found no usable tokenizer in {' or '.join(map(repr, candidates))}. Save the model's tokenizer "
        "beside it with tokenizer.save_pretrained."
    )


def _bare_vocabulary_settings(location: str) -> dict[str, Any]:
    """DeepSpeed-Chat saves only vocab.json and merges.txt, which would get GPT-2's special tokens."""
    path, config = find(location, "vocab.json"), read_config(location)
    if path is None or config.model_type != "opt":
        return {}
    tokens = {index: token for token, index in json.loads(path.read_bytes()).items()}
    named = {f"{role}_token": tokens[getattr(config, f"{role}_token_id")] for role in ("bos", "eos", "pad")}
    return {**named, "unk_token": named["eos_token"], "add_bos_token": True}


def _origin(location: str) -> str | None:
    path = find(location, "config.json")
    with loading(location):
        return adapter_base(location) or (
            json.loads(path.read_bytes()).get("_name_or_path") if path else None
        )
