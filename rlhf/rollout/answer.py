"""One sampled answer, with what is needed to recompute the distribution it came from."""

from bisect import bisect_left
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from rlhf.data.prompt import Prompt
from rlhf.guards.reading import AnswerStats
from rlhf.models.batch import LOG_SOFTMAX_ELEMENTS, Span
from rlhf.rollout.distribution import Distribution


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
    chosen, floored_rows = levels.new_tensor(tokens)[:, None], levels.new_tensor(floored)
    bits = [answer.kept for answer in answers if answer.kept is not None]
    kept = torch.cat(bits) if bits else None
    size = max(1, LOG_SOFTMAX_ELEMENTS[logits.is_cpu] // logits.shape[1])

    def read(chunk: Tensor, first: int) -> tuple[Tensor, Tensor, Tensor]:
        rows = slice(first, first + size)
        every = distribution.logprobs(chunk, levels[rows], None if kept is None else kept[rows])
        under_floor = floored_rows[bisect_left(floored, rows.start) : bisect_left(floored, rows.stop)] - first
        nothing = every.new_zeros(0)
        floored_chunk = chunk.index_select(0, under_floor), levels[rows][under_floor]
        return (
            every.gather(1, chosen[rows])[:, 0],
            distribution.end_logits(*floored_chunk) if len(under_floor) else nothing,
            -(every.exp() * every).sum(-1) if with_entropy else nothing,
        )

    # Autograd would keep every chunk's log-softmax, so the backward pass computes each again.
    run = (
        partial(checkpoint, read, use_reentrant=False)
        if logits.requires_grad and len(logits) > size
        else read
    )
    chunks = map(run, logits.split(size), range(0, len(logits), size))
    logprobs, end_logits, entropy = map(torch.cat, zip(*chunks, strict=True))
    return Replay(logprobs, end_logits, entropy if with_entropy else None)
