"""Which settings differ between configs."""

from collections.abc import Iterator, Sequence
from typing import Any


def differences(configs: Sequence[dict[str, Any]]) -> dict[str, list[Any]]:
    """For each such `key.path`, its value in each config; None in one that lacks it."""
    flat = [dict(_leaves(config)) for config in configs]
    columns = {key: [each.get(key) for each in flat] for leaves in flat for key in leaves}
    return {key: values for key, values in columns.items() if any(value != values[0] for value in values)}


def _leaves(settings: Any, path: str = "") -> Iterator[tuple[str, Any]]:
    if isinstance(settings, list) and all(isinstance(item, dict) for item in settings):
        settings = dict(enumerate(settings))
    if isinstance(settings, dict):
        for key, value in settings.items():
            yield from _leaves(value, f"{path}.{key}" if path else str(key))
    else:
        yield path, settings
