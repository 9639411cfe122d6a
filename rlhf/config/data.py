"""Where the prompts and the pre-training text come from."""

from typing import Literal

from pydantic import Field

from rlhf.config.section import Location, Section


class DataConfig(Section):
    path: Location | list[Location]
    """A file, a folder or a hub id; or a list of them, blended."""
    name: str | None = None
    """The config name of a hub dataset."""
    split: str | None = None
    """The split of a hub dataset or saved folder. Default: `train`, or the only one."""
    column: str | None = None
    """The column that holds the prompts. Default: recognised by name."""
    max_prompt_tokens: int = Field(256, ge=1)
    """The longest prompt, chat template included."""
    overlong: Literal["drop", "shorten"] = "drop"
    """What happens to a longer prompt."""
    chat_template: bool = True
    """Give a plain prompt to an actor that has a chat template as a user's message."""
    held_out: float = Field(0.1, ge=0, lt=1)
    """The share of prompts kept for evaluation and never trained on."""
    deepspeed_chat_split: str | None = None
    """Shares such as `2,4,4`: use only the rows that DeepSpeed-Chat gives its third step."""


class PretrainConfig(Section):
    path: Location | None = None
    """Text for a language-model loss mixed into each actor update: a file, a folder or a hub id."""
    name: str | None = None
    """The config name of a hub dataset."""
    coefficient: float = Field(1.0, ge=0)
    """The weight of that loss."""
