"""One forward and backward pass over a minibatch, for each loss. Each returns this rank's sums."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from rlhf.config.schema import PPOConfig
from rlhf.engine.base import Learner
from rlhf.models.batch import Span, micro_batches
from rlhf.ppo import losses
from rlhf.ppo.advantages import Whitener, gae, length_mask, token_rewards
from rlhf.ppo.kl import drift
from rlhf.rollout.answer import Answer, Replay, replay
from rlhf.rollout.distribution import Distribution


@dataclass(frozen=True)
class Estimate:
    values: Tensor  # [tokens], like the others
    advantages: Tensor
    returns: Tensor


@dataclass
class Experience:
    answer: Answer
    reference: Replay
    signal: float
    estimate: Estimate | None = None


def estimate(
    group: Sequence[Experience], values: Sequence[Tensor], ppo: PPOConfig, kl_coefficient: float
) -> None:
    """Fill in each answer's advantages, which depend on its own values alone."""
    kl = pad_sequence([item.answer.logprobs - item.reference.logprobs for item in group], batch_first=True)
    lengths = torch.tensor([len(row) for row in values], device=kl.device)
    rewards = token_rewards(kl.new_tensor([item.signal for item in group]), kl, lengths, kl_coefficient)
    mask = length_mask(lengths, kl.shape[1])
    advantages, returns = gae(
        rewards, pad_sequence(list(values), batch_first=True), mask, ppo.gamma, ppo.gae_lambda
    )
    for row, (item, own) in enumerate(zip(group, values, strict=True)):
        item.estimate = Estimate(own, advantages[row, : len(own)], returns[row, : len(own)])


def estimates(group: Sequence[Experience]) -> Estimate:
    """The group's estimates, end to end."""
    known = [item.estimate for item in group if item.estimate is not None]
    return Estimate(
        *(torch.cat([getattr(e, name) for e in known]) for name in ("values", "advantages", "returns"))
    )


def critic_pass(
    critic: Learner, own: Sequence[Experience], tokens: int, ppo: PPOConfig, kl_coefficient: float
) -> Tensor:
    """The first pass over an answer also supplies its old values, which saves a pass of their own."""
    total = torch.zeros((), device=critic.device)
    for indices, batch in micro_batches(critic, [item.answer.span for item in own]):
        values = critic(batch)[:, 0]
        loss = values.sum() * 0
        if group := [own[index] for index in indices]:
            if group[0].estimate is None:
                estimate(
                    group,
                    values.detach().split([len(item.answer.tokens) for item in group]),
                    ppo,
                    kl_coefficient,
                )
            old = estimates(group)
            loss = losses.value_loss(values, old.values, old.returns, ppo.value_clip).sum() / tokens
        critic.backward(loss)
        total += loss.detach()
    return total


@dataclass
class ActorSums:
    loss: Tensor
    drift: Tensor
    clipped: Tensor
    mismatch: Tensor
    """The largest gap between a token's sampling and training log-probability."""


def actor_pass(
    actor: Learner,
    own: Sequence[Experience],
    tokens: int,
    ppo: PPOConfig,
    distribution: Distribution,
    whiten: Whitener,
    hold_early_end: bool,
) -> ActorSums:
    sums = ActorSums(*torch.zeros(4, device=actor.device).unbind())
    for indices, batch in micro_batches(actor, [item.answer.span for item in own]):
        group = [own[index] for index in indices]
        if not group:
            actor.backward(actor(batch).float().sum() * 0)
            continue
        now = replay(actor(batch), [item.answer for item in group], distribution, ppo.entropy_bonus > 0)
        old_logprobs = torch.cat([item.answer.logprobs for item in group])
        loss = losses.policy_loss(
            now.logprobs, old_logprobs, whiten(estimates(group).advantages), ppo.clip
        ).sum()
        if now.entropy is not None:
            loss = loss - ppo.entropy_bonus * now.entropy.sum()
        if hold_early_end and len(now.end_logits):
            reference_end_logits = torch.cat([item.reference.end_logits for item in group])
            loss = loss + losses.early_end_loss(now.end_logits, reference_end_logits).sum()
        actor.backward(loss / tokens)
        log_ratio = now.logprobs.detach() - old_logprobs
        sums.loss = sums.loss + loss.detach() / tokens
        sums.drift = sums.drift + drift(now.logprobs.detach(), old_logprobs).sum() / tokens
        sums.clipped = sums.clipped + (log_ratio.expm1().abs() > ppo.clip).sum() / tokens
        sums.mismatch = torch.maximum(sums.mismatch, log_ratio.abs().max())
    return sums


def pretrain_pass(actor: Learner, own: Sequence[list[int]], tokens: int, coefficient: float) -> Tensor:
    total = torch.zeros((), device=actor.device)
    for indices, batch in micro_batches(actor, [Span(block[:-1], 0) for block in own]):
        logits = actor(batch).float()
        targets = torch.tensor(
            [token for index in indices for token in own[index][1:]] or [0], device=actor.device
        )
        loss = torch.nn.functional.cross_entropy(logits, targets, reduction="sum") * bool(indices) / tokens
        actor.backward(coefficient * loss)
        total += loss.detach()
    return total
