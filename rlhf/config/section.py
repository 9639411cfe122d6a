"""What every part of the config has in common."""

import difflib
import os
from pathlib import Path
from typing import Annotated, Any, Self

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, model_validator

from rlhf.config.trl_keys import TRL_KEYS


def _path_as_text(value: Any) -> Any:
    return os.fspath(value) if isinstance(value, os.PathLike) else value


Location = Annotated[str, BeforeValidator(_path_as_text), Field(min_length=1)]
"""A hub id or a local path. A relative path starts at the working directory, or else beside the config."""


class Section(BaseModel):
    model_config = ConfigDict(
        extra="forbid", allow_inf_nan=False, use_attribute_docstrings=True, coerce_numbers_to_str=True
    )

    @model_validator(mode="before")
    @classmethod
    def _name_unknown_keys(cls, given: Any) -> Any:
        if given is None:
            return {}
        for key in given if isinstance(given, dict) else ():
            if key not in cls.model_fields:
                nearest = difflib.get_close_matches(str(key).lower(), cls.model_fields, n=1, cutoff=0)
                raise ValueError(f"unknown key '{key}'; did you mean '{TRL_KEYS.get(key, nearest[0])}'?")
        return given


class NamesModel(Section):
    revision: str | None = Field(default=None, exclude=True)
    """The branch, tag or commit of a hub model. The same as `model: NAME@REVISION`."""

    @model_validator(mode="after")
    def _revision_joins_the_name(self) -> Self:
        """So that one text names a model everywhere, and a resumed run is held to it."""
        if self.revision:
            model = vars(self)["model"]
            if not model or Path(model).exists():
                raise ValueError("revision needs a hub id under model; remove it")
            vars(self)["model"] = f"{model.partition('@')[0]}@{self.revision}"
        return self
