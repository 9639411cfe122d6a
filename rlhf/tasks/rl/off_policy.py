"""How far the policy that sampled a batch is from the one that is about to be trained on it."""

import math
from collections.abc import Sequence

import torch

from rlhf.engine.base import Version
from rlhf.engine.ranks import Ranks
from rlhf.rollout.answer import Answer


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
