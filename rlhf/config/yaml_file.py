"""YAML files and `key.path=value` overrides to a validated config, and back."""

import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import yaml
from pydantic import ValidationError

from rlhf.config.paths import anchored
from rlhf.config.schema import Config
from rlhf.core.decoding import TextFile
from rlhf.core.errors import InputError

_REWARD_KINDS = ("model", "function", "url", "sum")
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


def load_config(path: str | Path, overrides: Sequence[str] = ()) -> Config:
    if not Path(path).is_file():
        raise InputError(f"The config {path} is not a file. Check the path.")
    text = "".join(TextFile(Path(path)).unfenced_lines())
    try:
        settings = yaml.load(_PASTED_SPACING.sub(_plain_spacing, text), _Loader)
    except yaml.YAMLError as error:
        mark = getattr(error, "problem_mark", None)
        raise InputError(
            f"{path}{f', line {mark.line + 1}' if mark else ''}: {getattr(error, 'problem', None) or error}. "
            "Write 'key: value', indent nested keys alike, and quote a value that holds ': ' or '#'."
        ) from None
    if not isinstance(settings, dict):
        raise InputError(f"{path} must hold settings such as 'actor: {{model: ...}}'; see docs/config.md.")
    return anchored(with_overrides(settings, overrides), [Path.cwd(), Path(path).parent])


def _plain_spacing(match: re.Match[str]) -> str:
    return match[0].replace("\t", "  ").replace("\xa0", " ")


def with_overrides(settings: dict[str, Any], overrides: Sequence[str] = ()) -> Config:
    """Apply `key.path=value` overrides to `settings`, in place, and validate the result."""
    for override in overrides:
        _apply(settings, override)
    try:
        return Config.model_validate(settings)
    except ValidationError as error:
        raise InputError(f"Bad config: {_explain(error)}") from None


def dump_config(config: Config) -> str:
    return yaml.safe_dump(config.model_dump(), sort_keys=False, allow_unicode=True)


def _apply(settings: dict[str, Any], override: str) -> None:
    key, equals, text = override.partition("=")
    if not equals:
        raise InputError(f"'{override}' is not an override. Write key.path=value, as in train.steps=100.")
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
    section[leaf] = _value(text)
    if parents == ["reward"] and leaf in _REWARD_KINDS and section[leaf]:
        for replaced in set(_REWARD_KINDS) - {leaf}:
            section.pop(replaced, None)


def _value(text: str) -> Any:
    """Scalars stay text for the schema to convert: YAML would mangle a path such as `run #2` or `007`."""
    if text in ("", "null", "~", "None"):
        return None
    if text[0] not in "[{\"'":
        return text
    try:
        return yaml.safe_load(text)
    except yaml.YAMLError:
        return text


def _explain(error: ValidationError) -> str:
    problems = []
    for problem in error.errors():
        where = ".".join(str(part) for part in problem["loc"] if "[" not in str(part))
        if problem["type"] == "missing":
            problems.append(f"{where} is required")
        elif problem["type"] == "value_error":
            problems.append(f"{where}: {problem['ctx']['error']}".removeprefix(": "))
        elif problem["type"] == "model_type":
            problems.append(f"{where} must be a section of keys and values, not {problem['input']!r}")
        else:
            problems.append(f"{where}: {problem['msg']}, not {problem['input']!r}")
    return "; ".join(dict.fromkeys(problems))
