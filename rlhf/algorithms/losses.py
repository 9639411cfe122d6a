"""Per-token losses. The caller sums them and divides by the token count over all ranks."""

import torch
from torch import Tensor

_MAX_LOG_RATIO = 20.0


def policy_loss(logprobs: Tensor, old_logprobs: Tensor, advantages: Tensor, clip: float) -> Tensor:
    ratio = (logprobs - old_logprobs).clamp(max=_MAX_LOG_RATIO).exp()
    return torch.maximum(-advantages * ratio, -advantages * ratio.clamp(1 - clip, 1 + clip))


def value_loss(values: Tensor, old_values: Tensor, returns: Tensor, clip: float) -> Tensor:
    clipped = old_values + (values - old_values).clamp(-clip, clip)
    return 0.5 * torch.maximum((values - returns) ** 2, (clipped - returns) ** 2)


def early_end_loss(end_logits: Tensor, reference_end_logits: Tensor) -> Tensor:
    """The KL of the choice to end or go on, where the actor is keener to end than the reference.

    The floor hides that choice from PPO. Left alone it drifts, and shows once the floor is gone.
    """
    keener = torch.maximum(end_logits, reference_end_logits)
    target = reference_end_logits.sigmoid()
    cross_entropy = torch.nn.functional.binary_cross_entropy_with_logits
    return cross_entropy(keener, target, reduction="none") - cross_entropy(
        reference_end_logits, target, reduction="none"
    )
