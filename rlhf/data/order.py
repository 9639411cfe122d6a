"""The order in which prompts are trained on: a function of the seed and the position alone."""

from collections.abc import Sequence
from functools import lru_cache

import numpy as np

from rlhf.data.prompt import Prompt


class PromptOrder:
    """An endless stream that visits every prompt once a pass, in a new order each pass."""

    def __init__(self, prompts: Sequence[Prompt], seed: int) -> None:
        self._prompts = prompts
        self._seed = seed

    def take(self, start: int, count: int) -> list[Prompt]:
        size = len(self._prompts)
        return [self._prompts[index_at(place, size, self._seed)] for place in range(start, start + count)]


def index_at(position: int, size: int, seed: int) -> int:
    """Which of `size` items stands at this position of the endless stream."""
    pass_number, offset = divmod(position, size)
    return int(_shuffled(size, seed, pass_number)[offset])


@lru_cache(maxsize=8)
def _shuffled(size: int, seed: int, pass_number: int) -> np.ndarray:
    # Unlike Generator's, RandomState's stream is frozen, so a resume survives an upgrade of NumPy.
    return np.random.RandomState([seed % 2**32, pass_number]).permutation(size)
