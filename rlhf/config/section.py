"""What every part of the config has in common."""

import difflib
import os
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any, Self

from pydantic import BaseModel, ConfigDict, Field, WrapValidator, model_validator

from rlhf.config.held import Held, is_data, is_model
from rlhf.config.trl_keys import NOT_SUPPORTED, TRL_KEYS


def _as_location(value: Any, as_text: Callable[[Any], str]) -> str:
    if isinstance(value, Held):
        return value
    if is_model(value) or is_data(value):
        return Held.of(value)
    return as_text(os.fspath(value) if isinstance(value, os.PathLike) else value)


Location = Annotated[str, Field(min_length=1), WrapValidator(_as_location)]
"""A hub id or a local path. A relative path starts at the working directory, or else beside the config."""


class Section(BaseModel):
    model_config = ConfigDict(
        extra="forbid",
        allow_inf_nan=False,
        use_attribute_docstrings=True,
        coerce_numbers_to_str=True,
        hide_input_in_errors=True,  # someone may have pasted a key
    )

    @model_validator(mode="before")
    @classmethod
    def _name_unknown_keys(cls, given: Any) -> Any:
        if given is None:
            return {}
        given = cls.spelled_out(given)
        for key in given if isinstance(given, dict) else ():
            if key not in cls.model_fields:
                raise ValueError(cls._explain_unknown(str(key)))
        return given

    @classmethod
    def _explain_unknown(cls, key: str) -> str:
        if key in NOT_SUPPORTED:
            return f"'{key}' is not supported; {NOT_SUPPORTED[key]}"
        near = difflib.get_close_matches(key.lower(), cls.model_fields, n=1, cutoff=0.65)
        if meant := TRL_KEYS.get(key) or next(iter(near), None):
            return f"unknown key '{key}'; did you mean '{meant}'?"
        return f"unknown key '{key}', which is not supported; the keys here are {', '.join(cls.model_fields)}"

    @classmethod
    def spelled_out(cls, given: Any) -> Any:
        """From Python, a model, a function or data may stand for the section that would name it."""
        for key, fits in (("model", is_model), ("function", callable), ("path", is_data)):
            if key in cls.model_fields and fits(given):
                return {key: given}
        return given


class NamesModel(Section):
    revision: str | None = Field(default=None, exclude=True)
    """The branch, tag or commit of a hub model. The same as `model: NAME@REVISION`."""
    tokenizer: Any = Field(default=None, exclude=True, repr=False)
    """From Python: the tokenizer of a `model` that is a loaded object. Default: the one it was saved with."""

    @model_validator(mode="after")
    def _tokenizer_joins_the_model(self) -> Self:
        if self.tokenizer is not None:
            model = vars(self)["model"]
            if not isinstance(model, Held) or not hasattr(self.tokenizer, "save_pretrained"):
                raise ValueError("tokenizer takes a loaded tokenizer, beside a loaded model; remove it")
            vars(self).update(model=Held.of(model.given, self.tokenizer), tokenizer=None)
        return self

    @model_validator(mode="after")
    def _revision_joins_the_name(self) -> Self:
        """So that one text names a model everywhere, and a resumed run is held to it."""
        if self.revision:
            model = vars(self)["model"]
            if not model or Path(model).exists():
                raise ValueError("revision needs a hub id under model; remove it")
            vars(self)["model"] = f"{model.partition('@')[0]}@{self.revision}"
        return self
