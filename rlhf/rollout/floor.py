"""The minimum length: which tokens are blocked, and when."""

from collections.abc import Sequence
from statistics import median

import torch
from torch import Tensor

from rlhf.config.goal import GoalConfig
from rlhf.rollout.content import ContentCounter, Vocabulary
from rlhf.rollout.stop_strings import StopWatcher

BLOCKED = -1e9
"""Finite, so that a blocked token's 0 × log-probability is 0 and not NaN."""
_MAX_DEFAULT_FLOOR = 8


def default_floor(reference_lengths: Sequence[int], goal: GoalConfig) -> int:
    """On a mix of tasks, the reference's shortest answers are the one-word ones, and it stays below those."""
    if goal.answer_words:
        return min(_MAX_DEFAULT_FLOOR, goal.answer_words[0])
    real = sorted(length for length in reference_lengths if length) or [0]
    return min(_MAX_DEFAULT_FLOOR, int(median(reference_lengths) / 4), real[len(real) // 20])


class Floor:
    """Level 0 blocks nothing, 1 blocks ending, and 2 allows only content, when time is running out.

    Which tokens would end an answer depends on how far it is into a stop string. Levels 3 and 4, 5 and 6
    and so on are levels 1 and 2 for the further kinds of state.
    """

    def __init__(self, vocabulary: Vocabulary, tokens: int, spelled_markers: Sequence[str] = ()) -> None:
        """A model that ends by spelling a marker is kept from starting one: after it comes only junk."""
        ending = vocabulary.is_end.clone()
        for marker in spelled_markers:
            ending[vocabulary.openers(marker)] = True
        self._block(
            vocabulary, tokens, ending | vocabulary.stops.completing if vocabulary.stops else ending[None]
        )

    def _block(self, vocabulary: Vocabulary, tokens: int, by_kind: Tensor) -> None:
        self.tokens, nothing = tokens, torch.zeros_like(by_kind[:1])
        self.ending_ids = by_kind.any(0).nonzero()[:, 0]
        self.ends = torch.cat([nothing, by_kind.repeat_interleave(2, 0)])[:, self.ending_ids]
        """[levels, ending ids]: those that each level blocks."""
        blocked = torch.stack([by_kind, by_kind | ~vocabulary.solid], 1).flatten(0, 1)
        self.bias = torch.cat([nothing, blocked]) * BLOCKED

    def binds(self, levels: Tensor) -> bool:
        """Whether anything may be blocked. A GPU is not asked, since the host would have to wait."""
        return self.tokens > 0 and (not levels.is_cpu or bool(levels.numpy().any()))

    def levels(
        self, counter: ContentCounter, position: Tensor, tokens_left: Tensor, stops: StopWatcher | None
    ) -> Tensor:
        content = counter.content
        if not self.tokens:
            return torch.zeros_like(content)
        secured = torch.where(tokens_left > 1, counter.settled, content)
        no_time = self.tokens - secured >= tokens_left
        is_open = 1 - counter.closed  # a closed answer is whole, however short
        if stops is None:
            return torch.where(no_time, 2, (content < self.tokens).long()) * is_open
        level = torch.where(no_time, 2, (stops.without_stop(content) < self.tokens).long()) * is_open
        return level + 2 * stops.kind * (level > 0)


class TokenFloor(Floor):
    """What a server's minimum length does: no end token among the first few, whatever those are."""

    def __init__(self, vocabulary: Vocabulary, tokens: int) -> None:
        self._block(vocabulary, tokens, vocabulary.is_end[None])

    def levels(
        self, counter: ContentCounter, position: Tensor, tokens_left: Tensor, stops: StopWatcher | None
    ) -> Tensor:
        return (position < self.tokens).long()
