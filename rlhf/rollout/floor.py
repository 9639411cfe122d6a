"""The minimum length: which tokens are blocked, and when."""

from collections.abc import Sequence
from statistics import median

import torch
from torch import Tensor

from rlhf.guards.health import shortest_usual
from rlhf.rollout.content import ContentCounter, Vocabulary

BLOCKED = -1e9
"""Finite, so that a blocked token's 0 × log-probability is 0 and not NaN."""
_MAX_DEFAULT_FLOOR = 8


def default_floor(reference_lengths: Sequence[int]) -> int:
    quarter = int(median(reference_lengths) / 4)
    return min(_MAX_DEFAULT_FLOOR, quarter, shortest_usual(reference_lengths))


class Floor:
    """Level 0 blocks nothing, 1 blocks ending, and 2 allows only content, when time is running out."""

    def __init__(self, vocabulary: Vocabulary, tokens: int, spelled_markers: Sequence[str] = ()) -> None:
        """A model that ends by spelling a marker is kept from starting one: after it comes only junk."""
        self.tokens = tokens
        ending = vocabulary.is_end.clone()
        for marker in spelled_markers:
            ending[vocabulary.openers(marker)] = True
        self.ending_ids = ending.nonzero()[:, 0]
        self.bias = torch.stack([torch.zeros_like(ending), ending, ending | ~vocabulary.solid]) * BLOCKED

    def levels(self, counter: ContentCounter, tokens_left: Tensor) -> Tensor:
        content = counter.content
        secured = torch.where(tokens_left > 1, counter.settled, content)
        no_time = self.tokens - secured >= tokens_left
        return torch.where(no_time, 2, (content < self.tokens).long())
