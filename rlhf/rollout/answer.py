"""One sampled answer, with what is needed to recompute the distribution it came from."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from rlhf.data.prompt import Prompt
from rlhf.guards.health import AnswerStats
from rlhf.models.batch import Span
from rlhf.rollout.distribution import Distribution

_CHUNK_ELEMENTS = {True: 2**21, False: 2**26}
"""Of the fp32 copies that a log-softmax makes: on a CPU, and on a GPU."""


@dataclass(frozen=True)
class Answer:
    prompt: Prompt
    tokens: list[int]
    """As sampled, the end token included."""
    text: str
    stats: AnswerStats
    finite: bool
    """False if the logits were not: the tokens then mean nothing."""
    logprobs: Tensor  # [tokens]
    levels: Tensor  # [tokens]: the floor's level at each
    floored: list[int]
    """The positions at which that level is above 0."""
    kept: Tensor | None  # [tokens, vocabulary / 8]

    @property
    def span(self) -> Span:
        """Each answer token is predicted from the position before it."""
        return Span(self.prompt.tokens + self.tokens[:-1], len(self.prompt.tokens) - 1)


@dataclass(frozen=True)
class Replay:
    """A model's view of sampled answers, their tokens laid end to end."""

    logprobs: Tensor  # [tokens]
    end_logits: Tensor  # [floored tokens]
    entropy: Tensor | None = None


def replay(
    logits: Tensor, answers: Sequence[Answer], distribution: Distribution, with_entropy: bool = False
) -> Replay:
    tokens, floored = list[int](), list[int]()
    for answer in answers:
        floored += [len(tokens) + position for position in answer.floored]
        tokens += answer.tokens
    levels = torch.cat([answer.levels for answer in answers])
    chosen = levels.new_tensor(tokens)[:, None]
    bits = [answer.kept for answer in answers if answer.kept is not None]
    kept = torch.cat(bits) if bits else None
    size = max(1, _CHUNK_ELEMENTS[logits.is_cpu] // logits.shape[1])
    logprobs, entropy = [], []
    for first, chunk in zip(range(0, len(logits), size), logits.split(size), strict=True):
        rows = slice(first, first + size)
        every = distribution.logprobs(chunk, levels[rows], None if kept is None else kept[rows])
        logprobs.append(every.gather(1, chosen[rows])[:, 0])
        if with_entropy:
            entropy.append(-(every.exp() * every).sum(-1))
    end_logits = logits.new_zeros(0, dtype=torch.float32)
    if floored:
        end_logits = distribution.end_logits(logits.index_select(0, levels.new_tensor(floored)))
    return Replay(torch.cat(logprobs), end_logits, torch.cat(entropy) if with_entropy else None)
