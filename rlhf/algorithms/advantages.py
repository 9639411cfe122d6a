"""Per-token rewards, GAE and whitening. Tensors are [answers, tokens]; True in a mask means "counts"."""

from dataclasses import dataclass

import torch
from torch import Tensor

from rlhf.core.stateful import StatefulFields

_ANSWERS_TO_WHITEN = 8
_MIN_STD = 0.01


def length_mask(lengths: Tensor, width: int) -> Tensor:
    return torch.arange(width, device=lengths.device) < lengths[:, None]


def token_rewards(scores: Tensor, kl: Tensor, lengths: Tensor, kl_coefficient: float) -> Tensor:
    """Every token pays for its KL, and the last one also earns the answer's score."""
    penalties = torch.where(length_mask(lengths, kl.shape[1]), -kl_coefficient * kl, 0.0)
    return penalties.scatter_add(1, lengths[:, None] - 1, scores[:, None])


def gae(rewards: Tensor, values: Tensor, mask: Tensor, gamma: float, lam: float) -> tuple[Tensor, Tensor]:
    """Advantages and returns. An answer's last token is terminal."""
    values = torch.where(mask, values, 0.0)
    next_values = torch.nn.functional.pad(values[:, 1:], (0, 1))
    advantages = torch.where(mask, rewards + gamma * next_values - values, 0.0)  # so far the TD errors
    # Each round doubles how far ahead they are summed. A matrix of discounts would be tokens × tokens.
    reach = 1
    while reach < rewards.shape[1]:
        advantages[:, :-reach] += (gamma * lam) ** reach * advantages[:, reach:]
        reach *= 2
    return advantages, advantages + values


@dataclass
class Whitener(StatefulFields):
    """Whitens over the whole batch. A small batch borrows from the steps before it.

    Centring a lone answer on its own mean would subtract the very reward it should learn from.
    """

    mean: float = 0.0
    mean_square: float = 1.0

    def observe(self, total: float, total_square: float, tokens: float, answers: int) -> None:
        weight = min(1.0, answers / _ANSWERS_TO_WHITEN)
        self.mean += weight * (total / tokens - self.mean)
        self.mean_square += weight * (total_square / tokens - self.mean_square)

    def __call__(self, advantages: Tensor) -> Tensor:
        std = max(self.mean_square - self.mean**2, _MIN_STD**2) ** 0.5
        return (advantages - self.mean) / std
