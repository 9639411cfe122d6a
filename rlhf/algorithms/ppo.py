"""PPO: a critic values each token, GAE turns rewards into advantages, and the ratio is clipped."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from rlhf.algorithms import losses
from rlhf.algorithms.advantages import Whitener, gae, length_mask, token_rewards
from rlhf.algorithms.base import Experience, Minibatch, PolicyLoss, ScoredBatch
from rlhf.config import Config
from rlhf.core.stateful import Stateful
from rlhf.engine.base import Engine, Learner
from rlhf.models.batch import micro_batches, read_spans
from rlhf.models.critic import calibrate_head, place_critic
from rlhf.rollout.answer import Answer


class PPO:
    def __init__(self, config: Config, engine: Engine, actor: Learner) -> None:
        self._settings, self._ranks = config.ppo, engine.ranks
        self._critic, on_raw_scale = place_critic(config, engine)
        self._needs_calibration = on_raw_scale and config.reward.calibrate
        self._whitener = Whitener()
        self.learners = {"critic": self._critic}
        self.states: dict[str, Stateful] = {"whitener": self._whitener}

    def calibrate(self, answers: Sequence[Answer]) -> None:
        if self._needs_calibration:
            calibrate_head(self._critic, [answer.span for answer in answers], self._ranks)

    def begin(self, batch: ScoredBatch) -> None:
        self._batch, self._needs_whitening = batch, self._settings.whiten
        self._targets: dict[int, Tensor] = {}  # [2, tokens]: the old values and the returns
        # With one minibatch the critic's training pass supplies the old values, which saves a pass.
        if self._settings.minibatches > 1:
            values = read_spans(self._critic, [item.answer.span for item in batch.own.values()])
            if values:
                self._run_gae(list(batch.own), [row[:, 0] for row in values])

    def estimate(self, minibatch: Minibatch) -> dict[str, Tensor]:
        rows, tokens = minibatch.own, minibatch.tokens
        answers = [self._batch.own[row].answer for row in rows]
        total = torch.zeros((), device=self._critic.device)
        for indices, batch in micro_batches(self._critic, [answer.span for answer in answers]):
            values = self._critic(batch)[:, 0]
            loss = values.sum() * 0  # a rank with nothing left still has to take part
            if group := [rows[index] for index in indices]:
                if group[0] not in self._targets:
                    self._run_gae(group, values.detach().split([len(answers[i].tokens) for i in indices]))
                old_values, returns = torch.cat([self._targets[row] for row in group], dim=1)
                loss = (
                    losses.value_loss(values, old_values, returns, self._settings.value_clip).sum() / tokens
                )
            self._critic.backward(loss)
            total += loss.detach()
        if self._needs_whitening:
            self._measure_advantages()
        return {"critic_loss": total}

    def policy_loss(self, items: Sequence[Experience], logprobs: Tensor, minibatch: Minibatch) -> PolicyLoss:
        log_ratio = logprobs - torch.cat([item.answer.logprobs for item in items])
        advantages = torch.cat([item.advantages for item in items])
        if self._settings.whiten:
            advantages = self._whitener(advantages)
        loss = losses.policy_loss(log_ratio, advantages, self._settings.clips)
        return PolicyLoss(loss.sum(), losses.is_clipped(log_ratio.detach(), self._settings.clips).sum())

    def _run_gae(self, rows: list[int], values: Sequence[Tensor]) -> None:
        group = [self._batch.own[row] for row in rows]
        kl = pad_sequence(
            [item.answer.logprobs - item.reference.logprobs for item in group], batch_first=True
        )
        lengths = torch.tensor([len(row) for row in values], device=kl.device)
        signals = kl.new_tensor([item.signal for item in group])
        rewards = token_rewards(signals, kl, lengths, self._batch.kl_coefficient)
        padded, mask = pad_sequence(list(values), batch_first=True), length_mask(lengths, kl.shape[1])
        advantages, returns = gae(rewards, padded, mask, self._settings.gamma, self._settings.gae_lambda)
        for index, (row, own) in enumerate(zip(rows, values, strict=True)):
            self._batch.own[row].advantages = advantages[index, : len(own)]
            self._targets[row] = torch.stack([own, returns[index, : len(own)]])

    def _measure_advantages(self) -> None:
        """Once a step, over all ranks."""
        self._needs_whitening = False
        nothing = torch.zeros(0, device=self._critic.device)
        advantages = torch.cat([nothing, *(item.advantages for item in self._batch.own.values())])
        moments = torch.stack([(advantages.double() ** power).sum() for power in (1, 2, 0)])
        total, total_square, tokens = self._ranks.sum(moments).tolist()
        if math.isfinite(total_square):
            self._whitener.observe(total, total_square, tokens, len(self._batch.signals))
