"""Per-token losses. The caller sums them and divides by the token count over all ranks."""

import torch
from torch import Tensor

from rlhf.algorithms.kl import approximate_kl
from rlhf.config.groups import Ratio

_MAX_LOG_RATIO = 20.0


def policy_loss(log_ratio: Tensor, advantages: Tensor, clips: tuple[float, float]) -> Tensor:
    """`clips` are how far the ratio may fall, and rise."""
    ratio = log_ratio.clamp(max=_MAX_LOG_RATIO).exp()
    return torch.maximum(-advantages * ratio, -advantages * ratio.clamp(1 - clips[0], 1 + clips[1]))


def is_clipped(log_ratio: Tensor, clips: tuple[float, float]) -> Tensor:
    change = log_ratio.expm1()
    return (change < -clips[0]) | (change > clips[1])


def pooled_log_ratio(log_ratio: Tensor, lengths: list[int], ratio: Ratio) -> Tensor:
    """For each token, the log of the ratio that it is clipped by: its own, or its whole answer's."""
    if ratio == "token":
        return log_ratio
    pool = torch.mean if ratio == "sequence" else torch.sum
    return torch.cat([pool(answer).expand_as(answer) for answer in log_ratio.split(lengths)])


def kl_loss(logprobs: Tensor, reference_logprobs: Tensor, log_ratio: Tensor | None) -> Tensor:
    """The k3 estimate. Unless it is weighted by the ratio, its gradient is that of the opposite KL."""
    estimate = approximate_kl((reference_logprobs - logprobs).clamp(max=_MAX_LOG_RATIO))
    return estimate if log_ratio is None else estimate * log_ratio.clamp(max=_MAX_LOG_RATIO).exp()


def value_loss(values: Tensor, old_values: Tensor, returns: Tensor, clip: float) -> Tensor:
    clipped = old_values + (values - old_values).clamp(-clip, clip)
    return 0.5 * torch.maximum((values - returns) ** 2, (clipped - returns) ** 2)


def early_end_loss(end_logits: Tensor, reference_end_logits: Tensor) -> Tensor:
    """The KL of the choice to end or go on, where the actor is keener to end than the reference.

    The floor hides that choice from the policy loss. Left alone it drifts, and shows once the floor is gone.
    """
    keener = torch.maximum(end_logits, reference_end_logits)
    target = reference_end_logits.sigmoid()
    cross_entropy = torch.nn.functional.binary_cross_entropy_with_logits
    return cross_entropy(keener, target, reduction="none") - cross_entropy(
        reference_end_logits, target, reduction="none"
    )
