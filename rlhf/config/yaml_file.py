"""YAML files and `key.path=value` overrides to a validated config, and back."""

import re
import reprlib
from collections.abc import Mapping, Sequence
from contextlib import suppress
from os import PathLike
from pathlib import Path
from typing import Any

import yaml
from pydantic import ValidationError

from rlhf.config.paths import anchored
from rlhf.config.relocation import Relocation, holds_a_run, is_stored_config
from rlhf.config.reward import REWARD_KINDS
from rlhf.config.schema import Config
from rlhf.core.decoding import TextFile
from rlhf.core.errors import InputError, first_line

MAX_BYTES = 2**18
MAX_DEPTH = 32
MAX_VALUES = 20_000
"""An alias counts as all that it stands for: a few nested ones can stand for billions."""

Overrides = Sequence[str] | Mapping[str, Any]
"""Each written as `key.path=value`, or a value for each `key.path`."""

_PROBLEMS_SHOWN = 10
_CHOOSES_A_REWARD = re.compile(rf"(eval\.)?reward\.(?P<kind>{'|'.join(REWARD_KINDS)})(\.url)?")
_PASTED_SPACING = re.compile(r"^[ \t\xa0]*(?:\w+:[ \t\xa0]+)?", re.MULTILINE)
"""Indentation and the gap after a key, where editors and web pages leave tabs and no-break spaces."""


class _Loader(yaml.SafeLoader):
    """Refuses a repeated key, which plain YAML would let replace the first in silence."""

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        seen = set()
        for key, _ in node.value:
            if str(key.value) in seen:
                raise yaml.MarkedYAMLError(problem=f"'{key.value}' is set twice", problem_mark=key.start_mark)
            seen.add(str(key.value))
        return super().construct_mapping(node, deep)


def _parse(text: str, origin: object) -> Any:
    too_deep = InputError(f"{origin} is nested deeper than the limit of {MAX_DEPTH} levels. Flatten it.")
    loader = _Loader(text)
    try:
        root = loader.get_single_node()
    except RecursionError:
        raise too_deep from None
    level, values = [root], 0
    for _ in range(MAX_DEPTH + 1):
        nested = [node for node in level if isinstance(node, yaml.CollectionNode)]
        if (values := values + sum(len(node.value) for node in nested)) > MAX_VALUES:
            raise InputError(
                f"{origin} holds more than the limit of {MAX_VALUES:,} values, with its aliases written out. "
                "Remove the aliases that repeat one another."
            )
        items = (item for node in nested for item in node.value)
        level = [part for item in items for part in (item if isinstance(item, tuple) else [item])]
    if level:
        raise too_deep
    try:
        return root and loader.construct_document(root)
    except ValueError as error:  # such as a date of 30 February
        raise yaml.YAMLError(first_line(error)) from None


def load_config(path: str | PathLike[str], overrides: Overrides = (), resume: bool = False) -> Config:
    """To `resume` by a config in one run's folder never trains another run unasked."""
    folder, changes = Path(path).parent, by_key(overrides)
    config = anchored(with_overrides(read_settings(path), changes), [Path.cwd(), folder])
    named = config.output_dir if resume and "output_dir" not in changes else None
    if named and Path(named).expanduser().resolve() != folder.resolve() and holds_a_run(folder):
        raise InputError(
            f"{path} lies in one run's folder, and its output_dir names another. Say which to resume: "
            f"add output_dir={folder} or output_dir={named}."
        )
    return config


def read_settings(path: str | PathLike[str]) -> dict[str, Any]:
    """A run's own config.yaml is about the folder that it lies in, wherever that was when it was written."""
    settings = _read_yaml(path)
    if not is_stored_config(Path(path)):
        return settings
    relocation = Relocation.of(Path(path).parent, settings)
    return relocation.applied_to(settings) | {"output_dir": str(relocation.new)}


def relocation_of(folder: Path) -> Relocation:
    """For the other paths that a run's folder holds. It changes nothing for a folder that is no run's."""
    with suppress(InputError):
        if is_stored_config(folder / "config.yaml"):
            return Relocation.of(folder, _read_yaml(folder / "config.yaml"))
    return Relocation.of(folder, {})


def _read_yaml(path: str | PathLike[str]) -> dict[str, Any]:
    if not Path(path).is_file():
        raise InputError(f"The config {path} is not a file. Check the path.")
    if Path(path).stat().st_size > MAX_BYTES:
        raise InputError(f"{path} is over a config's limit of {MAX_BYTES // 1024} KiB. Check the path.")
    text = "".join(TextFile(Path(path)).unfenced_lines())
    try:
        settings = _parse(_PASTED_SPACING.sub(_plain_spacing, text), path)
    except yaml.YAMLError as error:
        mark = getattr(error, "problem_mark", None)
        raise InputError(
            f"{path}{f', line {mark.line + 1}' if mark else ''}: {getattr(error, 'problem', None) or error}. "
            "Write 'key: value', indent nested keys alike, and quote a value that holds ': ' or '#'."
        ) from None
    if not isinstance(settings, dict):
        raise InputError(f"{path} must hold settings such as 'actor: {{model: ...}}'; see docs/config.md.")
    return settings


def _plain_spacing(match: re.Match[str]) -> str:
    return match[0].replace("\t", "  ").replace("\xa0", " ")


def with_overrides(settings: dict[str, Any], overrides: Overrides = ()) -> Config:
    """Apply overrides to `settings`, in place, and validate the result."""
    for key, value in by_key(overrides).items():
        _apply(settings, key, value)
    try:
        return Config.model_validate(settings)
    except ValidationError as error:
        raise InputError(f"Bad config: {_explain(error)}") from None


def dump_config(config: Config) -> str:
    return yaml.safe_dump(config.model_dump(), sort_keys=False, allow_unicode=True)


def by_key(overrides: Overrides) -> dict[str, Any]:
    if isinstance(overrides, Mapping):
        return dict(overrides)
    values: dict[str, Any] = {}
    for override in [overrides] if isinstance(overrides, str) else overrides:
        key, equals, text = override.partition("=")
        if not equals:
            raise InputError(f"'{override}' is not an override. Write key.path=value, as in train.steps=100.")
        values.pop(key, None)  # a key given again takes its turn last
        values[key] = _value(key, text)
    return values


def _apply(settings: dict[str, Any], key: str, value: Any) -> None:
    *parents, leaf = key.split(".")
    section: Any = settings
    for parent in parents:
        if isinstance(section, list) and parent.isdigit() and int(parent) < len(section):
            section = section[int(parent)]
        elif isinstance(section, dict):
            if section.get(parent) is None:
                section[parent] = {}
            section = section[parent]
        else:
            section = None
    if not isinstance(section, dict):
        raise InputError(f"Cannot set {key}: {'.'.join(parents)} is not a section of the config.")
    section[leaf] = value
    if value and (chosen := _CHOOSES_A_REWARD.fullmatch(key)):
        reward = settings["eval"]["reward"] if key.startswith("eval.") else settings["reward"]
        for replaced in set(REWARD_KINDS) - {chosen["kind"]}:
            reward.pop(replaced, None)


def _value(key: str, text: str) -> Any:
    """Scalars stay text for the schema to convert: YAML would mangle a path such as `run #2` or `007`."""
    if text in ("", "null", "~", "None"):
        return None
    if text[0] not in "[{\"'":
        return text
    try:
        return _parse(text, f"The value of {key}")
    except yaml.YAMLError:
        return text


def _explain(error: ValidationError) -> str:
    problems = []
    for problem in error.errors():
        where = ".".join(str(part) for part in problem["loc"] if "[" not in str(part))
        given = reprlib.repr(problem["input"])
        if problem["type"] == "missing":
            problems.append(f"{where} is required")
        elif problem["type"] == "value_error":
            problems.append(f"{where}: {problem['ctx']['error']}".removeprefix(": "))
        elif problem["type"] == "model_type":
            problems.append(f"{where} must be a section of keys and values, not {given}")
        else:
            problems.append(f"{where}: {problem['msg']}, not {given}")
    distinct = list(dict.fromkeys(problems))
    more = f"; and {len(distinct) - _PROBLEMS_SHOWN:,} more" * (len(distinct) > _PROBLEMS_SHOWN)
    return "; ".join(distinct[:_PROBLEMS_SHOWN]) + more
