"""Where the prompts and the pre-training text come from."""

from typing import Annotated, Any, Literal

from pydantic import AfterValidator, Field, field_validator

from rlhf.config.held import Held, is_data
from rlhf.config.pipeline import Shares
from rlhf.config.section import Location, Section

_TEMPLATE_ARGUMENTS = {"tokenize", "add_generation_prompt", "continue_final_message", "chat_template"}


def _known_encoding(name: str) -> str:
    try:
        "".encode(name)
    except LookupError:
        raise ValueError(f"'{name}' is not an encoding; write one such as utf-8 or cp1252") from None
    return name


Encoding = Annotated[str, AfterValidator(_known_encoding)]


class SourceConfig(Section):
    """One of several blended sources. A key that it leaves out comes from the `data` section."""

    path: Location
    """A file, a folder or a hub id."""
    name: str | None = None
    """The config name of a hub dataset."""
    split: str | None = None
    """The split of a hub dataset or folder."""
    column: str | None = None
    """The column that holds the prompts."""
    encoding: Encoding | None = None
    """The encoding of a text file."""
    weight: float = Field(default=1.0, gt=0, le=1000)
    """How often each of its prompts comes up in one pass over the blend."""
    deepspeed_chat_split: Shares | None = None
    """Its own shares, such as `1,0,0` for a source that is for fine-tuning alone."""


class DataConfig(Section):
    path: Location | list[Location | SourceConfig]
    """A file, a folder or a hub id; or a list of them, blended, each with its own settings if needed.
    From Python, also a Dataset, a data frame or a list of rows."""
    name: str | None = None
    """The config name of a hub dataset."""
    split: str | None = None
    """The split of a hub dataset or saved folder. Default: `train`, or the only one."""
    column: str | None = None
    """The column that holds the prompts. Default: recognised by name."""
    answer_column: str | None = None
    """`sft`: the column that holds the answers. Default: recognised by name."""
    chosen_column: str | None = None
    """The column that holds the better answer of a pair. Default: recognised by name."""
    rejected_column: str | None = None
    """The column that holds the worse one."""
    encoding: Encoding | None = None
    """The encoding of a text file that has no byte-order mark. Default: UTF-8, or a Windows code page."""
    max_prompt_tokens: int = Field(default=256, ge=1)
    """The longest prompt, chat template included."""
    max_tokens: int | None = Field(default=None, ge=4)
    """`sft`, `reward`: a prompt with its answer is cut to this. Default: the context, up to 1,024."""
    overlong: Literal["drop", "shorten"] = "drop"
    """What happens to a longer prompt."""
    chat_template: bool = True
    """Give a plain prompt to an actor that has a chat template as a user's message."""
    system_prompt: str | None = None
    """The system message of every row that has none of its own."""
    template_options: dict[str, Any] = Field(default_factory=dict)
    """Passed to the chat template, such as `{enable_thinking: false}`."""
    whole_rows: bool = True
    """Read [all that a row holds](data.md#conversations) for a chat template. A resumed run keeps its own."""
    conventions: bool = True
    """Read [other trainers' layouts](data.md#other-trainers-layouts) of calls and pairs, and obey marks on
    rows. A resumed run keeps its own."""
    held_out: float = Field(default=0.1, ge=0, lt=1)
    """The share of prompts kept for evaluation and never trained on."""
    held_out_path: Location | None = None
    """Held-out prompts from a source of their own, in place of that share."""
    shares: Shares | None = None
    """Of the prompts, for `sft`, `reward` and RL, each of which reads only its own. A pipeline's: `3,4,3`."""
    deepspeed_chat_split: Shares | None = None
    """Shares such as `2,4,4`: use only the rows that DeepSpeed-Chat gives to this step of its three."""
    deepspeed_chat_formats: bool = True
    """With that split, give [its named datasets](deepspeed-chat.md#datasets) its speaker cues and splits."""

    @field_validator("path", mode="before")
    @classmethod
    def _read_sources(cls, given: Any) -> Any:
        """Validated ahead of the union, which would report one mistake once for each alternative."""
        if is_data(given):
            return Held.of(given)
        if isinstance(given, dict):
            given = [given]
        if not isinstance(given, list):
            return given
        if not given:
            raise ValueError("the list is empty; name a file, a folder or a hub id")
        return [SourceConfig.model_validate(item) if isinstance(item, dict) else item for item in given]

    @field_validator("template_options")
    @classmethod
    def _switches(cls, given: dict[str, Any]) -> dict[str, Any]:
        """An override's value arrives as text, and to a template the text `false` is true."""
        if ours := given.keys() & _TEMPLATE_ARGUMENTS:
            raise ValueError(f"'{min(ours)}' is set by the trainer; remove it")
        switches = {"true": True, "false": False}
        return {name: switches.get(str(value).lower(), value) for name, value in given.items()}

    def sources(self) -> list[SourceConfig]:
        shared = self.model_dump(include={"name", "split", "column", "encoding"})
        own = (
            {"path": item} if isinstance(item, str) else item.model_dump(exclude_none=True)
            for item in (self.path if isinstance(self.path, list) else [self.path])
        )
        return [SourceConfig(**(shared | settings)) for settings in own]


class PretrainConfig(Section):
    path: Location | None = None
    """Text for a language-model loss mixed into each actor update: a file, a folder or a hub id."""
    name: str | None = None
    """The config name of a hub dataset."""
    split: str | None = None
    """The split of a hub dataset or folder. Default: `train`, or the only one."""
    column: str | None = None
    """The column that holds the text. Default: `text`."""
    encoding: Encoding | None = None
    """The encoding of a text file that has no byte-order mark."""
    coefficient: float = Field(default=1.0, ge=0)
    """The weight of that loss."""

    def source(self) -> SourceConfig:
        return SourceConfig(**self.model_dump(include={"path", "name", "split", "column", "encoding"}))
