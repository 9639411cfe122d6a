"""What scores an answer, and how the scores become a training signal."""

from collections.abc import Callable
from typing import Any, ClassVar, Literal, Self, get_args

from pydantic import Field, field_serializer, model_validator

from rlhf.config.judge import JudgeConfig
from rlhf.config.section import Location, NamesModel

REWARD_KINDS = ("model", "function", "url", "judge", "sum")
ONE_KIND = "set one of model, function and url, or a judge, or list several under sum"
JunkKind = Literal[
    "empty", "markers", "punctuation", "cut_short", "looping", "word_salad", "echo", "other_answer"
]
JUNK_KINDS: tuple[JunkKind, ...] = get_args(JunkKind)


class RewardSource(NamesModel):
    may_be_empty: ClassVar[bool] = False

    model: Location | None = None
    """A reward model: sequence classification, a LoRA adapter of one, or a DeepSpeed-Chat checkpoint."""
    function: str | Callable[..., Any] | None = None
    """`file.py:name` or `package.module:name`; from Python, also the function itself. A list is a `sum`."""
    url: str | None = None
    """A service that speaks OpenRLHF's remote-reward protocol."""
    judge: JudgeConfig | None = None
    """A [language model that scores by a rubric](rewards.md#judges)."""
    name: str | None = None
    """In a sum: the part is logged as `reward/NAME`."""
    weight: float = 1.0
    """What the score is multiplied by."""
    label: str | int | None = None
    """For a model with several labels: the one to reward. The score is its log-odds."""
    text: Literal["auto", "chat", "plain", "bare", "pair", "answer"] = "auto"
    """What a model reads: its chat template, prompt and answer joined or as a pair, or the answer alone.
    `bare` is `plain` with no speakers' names around a lone question."""
    convention: Literal["auto", "text", "messages", "verl", "openrlhf"] = "auto"
    """[What a function or a service gets](rewards.md#conventions)."""
    append_eos: bool | None = None
    """End plain text with EOS, as TRL does in training. Default: for causal models with one logit."""
    max_tokens: int | None = Field(default=None, ge=4)
    """The longest text a model reads. Default: its own limit."""
    timeout: float = Field(default=60.0, gt=0)
    """Seconds to wait for the reply of a service or a judge."""
    time_limit: float | None = Field(default=None, gt=0)
    """Seconds that a function may take over one batch. After that the run is saved, and ends."""
    retries: int = Field(default=4, ge=0)
    """Further attempts after a failed request."""
    concurrency: int | None = Field(default=None, ge=1)
    """How many calls [run at the same time](rewards.md#concurrency). Above 1, functions run in threads.
    Default: 8 requests to a judge, and one call of a function."""

    def _kinds(self) -> list[str]:
        return [kind for kind in REWARD_KINDS if getattr(self, kind, None)]

    @model_validator(mode="after")
    def _one_kind(self) -> Self:
        if not self._kinds() and self.may_be_empty:
            return self
        if len(self._kinds()) != 1:
            found = " and ".join(self._kinds()) or "none"
            raise ValueError(f"{ONE_KIND}; found {found}")
        if self.url and not self.url.startswith(("http://", "https://")):
            raise ValueError(f"url must start with http:// or https://, not {self.url!r}")
        fitting = ("text", "messages", "verl") if self.function else ("text", "openrlhf") if self.url else ()
        if self.convention not in ("auto", *fitting):
            fix = f"use {' or '.join(fitting)}" if fitting else "set it on a function or a url"
            raise ValueError(f"convention {self.convention} does not fit a {self._kinds()[0]}; {fix}")
        return self

    @field_serializer("function")
    def _function_as_text(self, function: str | Callable[..., Any] | None) -> str | None:
        if not callable(function):
            return function
        name = getattr(function, "__qualname__", type(function).__qualname__)
        code = getattr(function, "__code__", None)
        return f"{code.co_filename if code else type(function).__module__}:{name}"


class RewardConfig(RewardSource):
    sum: list[RewardSource] = Field(default_factory=list)
    """Several rewards, each with the keys above, added by weight."""
    calibrate: bool = True
    """Measure scores in standard deviations (σ) from the mean of the reference's answers."""
    clip: float | None = Field(default=None, gt=0)
    """A hard limit on the calibrated score. Without one, scores beyond 5σ are compressed."""
    cutoff_penalty: float | None = Field(default=None, ge=0)
    """σ taken from an answer cut off by the length limit. Default: the share the reference finishes."""
    offload: bool = False
    """Keep reward models in host memory between uses."""
    on_error: Literal["stop", "skip"] = "stop"
    """With `skip`, an answer [on which the reward fails](rewards.md#errors) gets no score."""
    max_skipped_share: float = Field(default=0.25, gt=0, le=1)
    """The run is saved, and ends, if more than this share of the latest answers are skipped."""

    @classmethod
    def spelled_out(cls, given: Any) -> Any:
        """A list of functions is their sum, as in TRL."""
        given = {"function": given} if isinstance(given, list | tuple) else super().spelled_out(given)
        if not (isinstance(given, dict) and isinstance(listed := given.get("function"), list | tuple)):
            return given
        if given.get("sum"):
            raise ValueError("a list under function is a sum already; list all the parts in one of the two")
        own = {key: given[key] for key in given.keys() & {"convention"}}
        parts = [own | (each if isinstance(each, dict) else {"function": each}) for each in listed]
        return {key: given[key] for key in given.keys() - {"function", *own}} | {"sum": parts}

    @property
    def sources(self) -> list[RewardSource]:
        return (self.sum or [self]) if self._kinds() else []
