"""What every kind of reward offers, and what it may know of the run."""

import logging
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from threading import Lock
from typing import Any, NamedTuple, Protocol

from rlhf.core.errors import RewardError
from rlhf.data.prompt import Prompt

_LONGEST_SHOWN = 600
_COUNTING = Lock()


@dataclass(frozen=True)
class Failure:
    """Stands in for the score of an answer that is skipped."""

    message: str


Score = float | Failure | None
"""None where a reward does not apply."""


class Batch(NamedTuple):
    prompts: Sequence[Prompt]
    answers: Sequence[str]
    tokens: Sequence[list[int]]

    def rows(self, start: int, end: int) -> "Batch":
        return Batch(self.prompts[start:end], self.answers[start:end], self.tokens[start:end])


class Source(Protocol):
    def score(
        self, prompts: Sequence[Prompt], answers: Sequence[str], answer_tokens: Sequence[list[int]]
    ) -> Sequence[Score]:
        """One raw score for each answer. Raises RewardError."""
        ...

    def reads(self, column: str) -> bool: ...


@dataclass
class Context:
    """Each part of a reward has its own."""

    note: Callable[[str], None] = logging.getLogger("rlhf").info
    actor_tokenizer: Callable[[], Any] | None = None
    section: str = "reward"
    """Where the reward is in the config, for messages."""
    skips: bool = False
    concurrency: int | None = None
    seed: int = 0
    steps_done: int = 0
    steps: int = 0
    figures: dict[str, list[float]] = field(default_factory=dict)
    """What a source has reported beside its scores, since they were last collected."""
    retried: dict[str, int] = field(default_factory=dict)
    """Its failed attempts in that time, by cause."""

    def log(self, name: str, value: Any) -> None:
        """Only numbers have a mean to log."""
        try:
            if not isinstance(value, str | bytes):
                figure = float(value)
                self.figures.setdefault(str(name), []).append(figure)
        except (TypeError, ValueError):
            pass

    def count(self, cause: str, attempts: int = 1) -> None:
        with _COUNTING:
            self.retried[cause] = self.retried.get(cause, 0) + attempts

    def fail(self, error: RewardError, prompt: Prompt, *answers: str) -> Failure:
        """Ends the run, unless such answers are to be skipped."""
        shown = "".join(f"\n  Answer: {_shown(answer)}" for answer in answers)
        message = f"{error}\n  Prompt: {_shown(prompt.text)}{shown}"
        if self.skips:
            return Failure(message)
        way_out = f"To leave such answers unscored and go on, set {self.section}.on_error: skip."
        raise RewardError(f"{message}\n{way_out}") from error.__cause__


def _shown(text: str) -> str:
    if len(text) <= _LONGEST_SHOWN:
        return repr(text)
    half = _LONGEST_SHOWN // 2
    return f"{text[:half]!r} … {len(text) - 2 * half:,} characters … {text[-half:]!r}"
