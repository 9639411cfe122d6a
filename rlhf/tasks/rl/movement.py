"""How far the actor has moved from an earlier policy, read on answers that are already sampled."""

from collections.abc import Container, Sequence

import torch
from torch import Tensor

from rlhf.algorithms.kl import approximate_kl
from rlhf.engine.base import Placed
from rlhf.engine.ranks import Ranks
from rlhf.rollout.answer import Answer, replay_each
from rlhf.rollout.distribution import Distribution
from rlhf.rollout.sampler import Rollout

ANSWERS = 16
"""Enough for a measurement, over all ranks."""
_MAX_LOG_RATIO = 3.0
"""One rare token that has become likely would otherwise be the whole estimate."""


def answers_in(rollout: Rollout, rows: Container[int]) -> list[Answer]:
    """This rank's share of them."""
    return [answer for row, answer in zip(rollout.rows, rollout.answers, strict=True) if row in rows]


def read_logprobs(actor: Placed, answers: Sequence[Answer], distribution: Distribution) -> list[Tensor]:
    """For each of this rank's answers. Collective."""
    return [seen.logprobs for seen in replay_each(actor, answers, distribution)]


def kl_since(
    before: Sequence[Tensor],
    actor: Placed,
    answers: Sequence[Answer],
    distribution: Distribution,
    ranks: Ranks,
) -> float:
    """In nats an answer, from the policy that gave them the log-probabilities `before`. Collective."""
    total = torch.zeros((), device=actor.device)
    for old, new in zip(before, read_logprobs(actor, answers, distribution), strict=True):
        total += approximate_kl((new - old).clamp(max=_MAX_LOG_RATIO)).sum()
    kl, count = ranks.sum(torch.stack([total, total.new_tensor(len(answers))])).tolist()
    return kl / count
