"""What the user wants of an answer, where that is not what the reference gives."""

from typing import Self

from pydantic import Field, model_validator

from rlhf.config.section import Section

FEW_WORDS = 4
"""Shorter answers are a task of their own kind: their length says nothing, and they often coincide."""


class GoalConfig(Section):
    answer_words: tuple[int, int] | None = None
    """The shortest and longest answer that is wanted, as in `[1, 5]`. Default: near the reference's."""
    same_answers: bool | None = None
    """Many prompts rightly share an answer, as in classification. Default: if answers have under 4 words."""
    habits: list[str] = Field(default_factory=list)
    """[Phrases or forms that are wanted](habits.md#wanted-habits), and so raise no `reward_hacked`."""

    @model_validator(mode="after")
    def _is_a_range(self) -> Self:
        if self.answer_words and not 1 <= self.answer_words[0] <= self.answer_words[1]:
            raise ValueError("answer_words is the shortest and the longest length, from 1 up, as in [1, 5]")
        return self
