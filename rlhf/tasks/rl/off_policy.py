"""The correction for a batch that another engine or older weights have sampled, and its size."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from rlhf.engine.base import Version
from rlhf.engine.ranks import Ranks
from rlhf.rollout.answer import Answer


def importance_weighted(logprobs: Tensor, answers: Sequence[Answer], max_weight: float | None) -> Tensor:
    """The same values, with each token's gradient scaled by its importance weight, whatever the loss.

    A whole answer's weight would be exact, but over a thousand tokens rounding alone takes it to nearly 0.
    """
    if not any(answer.served for answer in answers):
        return logprobs
    weights = torch.cat([answer.log_weights for answer in answers]).exp().clamp(max=max_weight or math.inf)
    return logprobs.detach() + weights * (logprobs - logprobs.detach())


def off_policy_figures(
    answers: Sequence[Answer], present: Version, max_weight: float | None, ranks: Ranks
) -> dict[str, float]:
    """For the metrics, over all ranks' tokens. There are none if the actor itself sampled. Collective."""
    if not (served := answers[0].served):
        return {}
    log_weights, bound = torch.cat([answer.log_weights for answer in answers]), max_weight or math.inf
    weights = log_weights.exp()
    figures = {
        "sampler_gap": log_weights.abs(),
        "importance_weight": weights.clamp(max=bound),
        "importance_capped_share": (weights > bound).float(),
    }
    sums = torch.stack([*figures.values(), torch.ones_like(weights)]).sum(1)
    *totals, tokens = ranks.sum(sums).tolist()
    means = {name: total / tokens for name, total in zip(figures, totals, strict=True)}
    return means | {"updates_behind": present.updates - served.version.updates}
