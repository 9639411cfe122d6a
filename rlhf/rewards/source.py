"""What every kind of reward offers, and what it may know of the run."""

import logging
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any, Protocol

from rlhf.core.signals import wait_for
from rlhf.data.prompt import Prompt


class Source(Protocol):
    def score(
        self, prompts: Sequence[Prompt], answers: Sequence[str], answer_tokens: Sequence[list[int]]
    ) -> list[float | None]:
        """One raw score for each answer; None where this reward does not apply. Raises RewardError."""
        ...

    def reads(self, column: str) -> bool: ...


@dataclass
class Context:
    note: Callable[[str], None] = logging.getLogger("rlhf").info
    actor_tokenizer: Callable[[], Any] | None = None
    steps_done: int = 0
    steps: int = 0
    figures: dict[str, list[float]] = field(default_factory=dict)
    """What a source has reported beside its scores, since they were last collected."""

    def log(self, name: str, value: Any) -> None:
        """Only numbers have a mean to log."""
        try:
            if not isinstance(value, str | bytes):
                figure = float(value)
                self.figures.setdefault(str(name), []).append(figure)
        except (TypeError, ValueError):
            pass


@dataclass(frozen=True)
class Watched:
    """A source that may hang: the wait for it is announced, and can be given up."""

    source: Source
    name: str
    context: Context
    time_limit: float | None

    def score(
        self, prompts: Sequence[Prompt], answers: Sequence[str], answer_tokens: Sequence[list[int]]
    ) -> list[float | None]:
        work = partial(self.source.score, prompts, answers, answer_tokens)
        return wait_for(f"the reward '{self.name}'", work, self.context.note, self.time_limit)

    def reads(self, column: str) -> bool:
        return self.source.reads(column)
