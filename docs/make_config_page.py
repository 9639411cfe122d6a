"""Writes config.md from the schema: python docs/make_config_page.py"""

import json
from pathlib import Path

from pydantic import BaseModel
from pydantic.fields import FieldInfo

from rlhf.config import Config

PAGE = Path(__file__).with_name("config.md")
INTRODUCTION = """# Config

A config is a YAML file. Only `actor.model`, one reward and `data.path` are required. Any key can be set
on the command line as `key.path=value`, and `null` brings back a default that depends on the run.
An unknown or repeated key is an error. A relative path starts at the working directory, or else beside
the config. σ is the standard deviation of the scores of the reference's own answers.

Where the default lengths do not fit the actor's context, they are lowered. Lengths that you set are refused.

`python docs/make_config_page.py` writes this page from the schema.
"""


def _row(key: str, field: FieldInfo) -> str:
    default = (
        "required" if field.is_required() else f"`{json.dumps(field.get_default(call_default_factory=True))}`"
    )
    return f"| `{key}` | {default} | {' '.join((field.description or '').split())} |"


def _table(title: str, fields: dict[str, FieldInfo]) -> str:
    rows = (_row(key, field) for key, field in fields.items())
    return "\n".join([f"## {title}\n", "| Key | Default | Meaning |", "| --- | --- | --- |", *rows, ""])


def render() -> str:
    sections = {
        name: field.annotation.model_fields
        for name, field in Config.model_fields.items()
        if isinstance(field.annotation, type) and issubclass(field.annotation, BaseModel)
    }
    top = {name: field for name, field in Config.model_fields.items() if name not in sections}
    return "\n".join(
        [INTRODUCTION, _table("Top level", top), *(_table(f"`{n}`", f) for n, f in sections.items())]
    )


if __name__ == "__main__":
    PAGE.write_text(render(), encoding="utf-8")
