"""What every kind of reward offers."""

from collections.abc import Sequence
from typing import Protocol

from rlhf.data.prompt import Prompt


class Source(Protocol):
    def score(
        self, prompts: Sequence[Prompt], answers: Sequence[str], answer_tokens: Sequence[list[int]]
    ) -> list[float | None]:
        """One raw score for each answer; None where this reward does not apply. Raises RewardError."""
        ...
