"""What GRPO and RLOO share: an answer is judged against the other answers to its prompt, with no critic.

The KL is charged before answers are compared. At the optimum, reward minus that charge is the same for every
answer to a prompt, so each advantage is 0 whatever it is then divided by.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence
from itertools import groupby
from statistics import fmean

import torch
from torch import Tensor

from rlhf.algorithms import losses
from rlhf.algorithms.base import (
    Experience,
    Minibatch,
    PolicyLoss,
    ScoredBatch,
    weights_of,
)
from rlhf.config import Config
from rlhf.config.groups import Ratio
from rlhf.core.stateful import Stateful
from rlhf.engine.base import Engine, Learner
from rlhf.rollout.answer import Answer

_ADDED_TO_DEVIATION = 1e-4


def in_groups(rows: Iterable[int], size: int) -> list[list[int]]:
    """A prompt's answers are neighbours in the batch. Rows that are left out leave their group smaller."""
    return [list(group) for _, group in groupby(sorted(rows), lambda row: row // size)]


def _deviation(values: Sequence[float]) -> float:
    """Unlike `statistics.stdev`, it passes an infinity on, to be reported as a fault of the loss."""
    return math.dist(values, [fmean(values)] * len(values)) / math.sqrt(len(values) - 1)


class GroupAlgorithm(ABC):
    default_ratio: Ratio

    def __init__(self, config: Config, engine: Engine, actor: Learner) -> None:
        self._config, self._settings = config, config.group
        self._ratio = config.group.ratio or self.default_ratio
        self.learners: dict[str, Learner] = {}
        self.states: dict[str, Stateful] = {}

    @staticmethod
    @abstractmethod
    def compare(returns: Sequence[float]) -> list[float]:
        """Each of a group's two or more returns, less its baseline."""

    def calibrate(self, answers: Sequence[Answer]) -> None:  # noqa: B027
        """There is no critic to calibrate."""

    def begin(self, batch: ScoredBatch) -> None:
        self._kl_in_loss = batch.kl_coefficient if self._settings.kl_in == "loss" else 0.0
        advantages = self.advantages(batch.signals, batch.kl, batch.kl_coefficient - self._kl_in_loss)
        for row, item in batch.own.items():
            item.advantages = torch.full_like(item.answer.logprobs, advantages[row])

    def advantages(self, signals: dict[int, float], kl: Sequence[float], price: float) -> dict[int, float]:
        """By row. Every rank works out the whole batch's, so a group may lie on several."""
        returns = {row: signal - price * kl[row] for row, signal in signals.items()}

        def divisor(rows: Sequence[int]) -> float:
            # Where the KL alone differs, dividing by its spread would cancel its coefficient.
            if len({signals[row] for row in rows}) == 1:
                return 1.0
            return _deviation([returns[row] for row in rows]) + _ADDED_TO_DEVIATION

        shared = divisor(list(returns)) if self._settings.scale == "batch" else 1.0
        advantages = dict.fromkeys(returns, 0.0)
        for rows in in_groups(returns, self._settings.size):
            # Measured from the first, equal returns give exactly 0. Adam would blow up a rounding error.
            relative = [returns[row] - returns[rows[0]] for row in rows]
            if any(relative):
                scale = divisor(rows) if self._settings.scale == "group" else shared
                advantages |= {row: a / scale for row, a in zip(rows, self.compare(relative), strict=True)}
        return advantages

    def estimate(self, minibatch: Minibatch) -> dict[str, Tensor]:
        return {}

    def policy_loss(self, items: Sequence[Experience], logprobs: Tensor, minibatch: Minibatch) -> PolicyLoss:
        counts = [len(item.advantages) for item in items]
        lengths = logprobs.new_tensor([count for count in counts for _ in range(count)])
        own_log_ratio = logprobs - torch.cat([item.answer.logprobs for item in items])
        log_ratio = losses.pooled_log_ratio(own_log_ratio, counts, self._ratio)
        advantages, clips = torch.cat([item.advantages for item in items]), self._config.ppo.clips
        loss = losses.policy_loss(log_ratio, advantages, clips)
        if self._ratio == "product":
            loss = loss / lengths  # one term for the whole answer, which its tokens share
        if self._kl_in_loss:
            reference = torch.cat([item.reference.logprobs for item in items])
            kl = losses.kl_loss(logprobs, reference, own_log_ratio if self._settings.kl_correction else None)
            loss = loss + self._kl_in_loss * kl
        total = (loss * weights_of(items, counts) * self._weights(lengths, minibatch)).sum()
        return PolicyLoss(total, losses.is_clipped(log_ratio.detach(), clips).sum())

    def _weights(self, lengths: Tensor, minibatch: Minibatch) -> Tensor | float:
        """What each token counts for, where a mean over the minibatch's tokens gives each 1."""
        usual = minibatch.tokens / minibatch.answers
        longest = self._config.generation.max_answer_tokens
        divisors: dict[str, Tensor | float] = {
            "token": usual,
            "answer": lengths,
            "constant": longest,
            "sum": 1,
        }
        return usual / divisors[self._settings.average]
