"""What a verifiable task consists of."""

from collections.abc import Callable
from dataclasses import dataclass
from random import Random

MOST_PROMPTS = 2000


@dataclass(frozen=True)
class Task:
    name: str
    prompts: Callable[[], list[str]]
    long_answer: Callable[[str, Random], str]
    short_answer: Callable[[str, Random], str]
    is_right: Callable[[str, str], bool]
    tuning_steps: int
    tuning_batch: int
    """Long answers in a fine-tuning step; short ones come on top."""
    steps: int
    batch_size: int
    learning_rate: float
    max_answer_tokens: int
    test_prompts: int = 400

    def split(self) -> tuple[list[str], list[str]]:
        """The prompts to train on, and those that neither fine-tuning nor RL sees."""
        prompts = self.prompts()
        Random(0).shuffle(prompts)
        return prompts[self.test_prompts :][:MOST_PROMPTS], prompts[: self.test_prompts]
