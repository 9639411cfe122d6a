"""One step's PPO updates. Actor and critic are stepped together or not at all, on every rank alike."""

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from statistics import fmean

import numpy as np
import torch

from rlhf.config import Config
from rlhf.data.pretrain import TextBlocks
from rlhf.engine.base import Engine, Learner
from rlhf.models.batch import read_spans
from rlhf.ppo.advantages import Whitener
from rlhf.rollout.distribution import Distribution
from rlhf.training import passes
from rlhf.training.passes import Experience
from rlhf.training.rollouts import Rollout, Stream


@dataclass(frozen=True)
class Pace:
    step: int
    kl_coefficient: float
    learning_rate_factor: float


@dataclass
class Outcome:
    updates: int = 0
    fault: str | None = None
    overflow: bool = False
    figures: dict[str, list[float]] = field(default_factory=lambda: defaultdict(list))

    def mean(self, name: str) -> float | None:
        return fmean(self.figures[name]) if self.figures.get(name) else None


@dataclass
class Updater:
    config: Config
    engine: Engine
    actor: Learner
    critic: Learner
    distribution: Distribution
    pretraining: TextBlocks | None = None
    whitener: Whitener = field(default_factory=Whitener)

    def update(self, rollout: Rollout, signals: Sequence[float], pace: Pace) -> Outcome:
        """An answer whose signal is not finite is left out."""
        outcome = Outcome(fault=rollout.fault)
        rows = [row for row, signal in enumerate(signals) if math.isfinite(signal)]
        if outcome.fault or not rows:
            return outcome
        shares = zip(
            self.engine.ranks.share(range(len(signals))), rollout.answers, rollout.reference, strict=True
        )
        own = {row: Experience(answer, seen, signals[row]) for row, answer, seen in shares if row in rows}
        ppo = self.config.ppo
        if ppo.minibatches > 1:
            self._estimate_all(list(own.values()), pace)
        for minibatch in self._minibatches(rows, pace.step):
            mine = [own[row] for row in minibatch if row in own]
            tokens = sum(rollout.stats[row].tokens for row in minibatch)
            critic_loss = passes.critic_pass(self.critic, mine, tokens, ppo, pace.kl_coefficient)
            if not outcome.updates and ppo.whiten:
                self._observe_advantages(list(own.values()), len(rows))
            sums = passes.actor_pass(
                self.actor, mine, tokens, ppo, self.distribution, self.whitener, self.config.guards.enabled
            )
            totals = {
                "critic_loss": critic_loss,
                "actor_loss": sums.loss,
                "drift": sums.drift,
                "clip_share": sums.clipped,
            }
            if self.pretraining is not None:
                totals["pretrain_loss"] = self._pretrain(self.pretraining, minibatch, pace.step)
            if not outcome.updates:
                outcome.figures["logprob_mismatch"].append(
                    max(self.engine.ranks.gather(float(sums.mismatch)))
                )
            summed = self.engine.ranks.sum(torch.stack(list(totals.values()))).tolist()
            if not self._apply(dict(zip(totals, summed, strict=True)), pace, outcome):
                break
        return outcome

    def _apply(self, figures: dict[str, float], pace: Pace, outcome: Outcome) -> bool:
        """Step both models, or drop both gradients and return False."""
        moved_too_far = outcome.updates and figures["drift"] > (self.config.kl.early_stop or math.inf)
        if not moved_too_far:
            for name, value in figures.items():
                outcome.figures[name].append(value)
            self._find_fault(figures, outcome)
        if moved_too_far or outcome.fault:
            self.actor.discard()
            self.critic.discard()
            return False
        factor = pace.learning_rate_factor
        outcome.figures["actor_grad_norm"].append(self.actor.step(factor * self.config.actor_learning_rate))
        outcome.figures["critic_grad_norm"].append(
            self.critic.step(factor * self.config.critic_learning_rate)
        )
        self.engine.loss_scale.succeed()
        outcome.updates += 1
        return True

    def _find_fault(self, figures: dict[str, float], outcome: Outcome) -> None:
        for name, value in figures.items():
            if name.endswith("_loss") and not math.isfinite(value):
                outcome.fault = f"loss ({name})"
                return
        for owner, learner in (("actor", self.actor), ("critic", self.critic)):
            if tensor := learner.broken_gradient():
                outcome.fault = f"gradient of the {owner}'s {tensor}"
                outcome.overflow = self.engine.loss_scale.back_off()
                return

    def _minibatches(self, rows: list[int], step: int) -> Iterator[list[int]]:
        """Drawn from the whole batch, so that the updates do not depend on the number of ranks."""
        random = np.random.default_rng((self.config.seed, Stream.MINIBATCHES, step))
        count = min(self.config.ppo.minibatches, len(rows))
        for _ in range(self.config.ppo.epochs):
            yield from (sorted(part.tolist()) for part in np.array_split(random.permutation(rows), count))

    def _estimate_all(self, own: list[Experience], pace: Pace) -> None:
        values = read_spans(self.critic, [item.answer.span for item in own])
        if own:
            passes.estimate(own, [row[:, 0] for row in values], self.config.ppo, pace.kl_coefficient)

    def _observe_advantages(self, own: list[Experience], answers: int) -> None:
        advantages = passes.estimates(own).advantages if own else torch.zeros(0, device=self.engine.device)
        moments = torch.stack([(advantages.double() ** power).sum() for power in (1, 2, 0)])
        total, total_square, tokens = self.engine.ranks.sum(moments).tolist()
        if math.isfinite(total_square):
            self.whitener.observe(total, total_square, tokens, answers)

    def _pretrain(self, text: TextBlocks, minibatch: list[int], step: int) -> torch.Tensor:
        """One block of text for each answer."""
        size = self.config.train.batch_size
        step_blocks = text.take((step - 1) * size, size)
        blocks = [step_blocks[row] for row in minibatch]
        tokens = sum(len(block) - 1 for block in blocks)
        return passes.pretrain_pass(
            self.actor, self.engine.ranks.share(blocks), tokens, self.config.pretrain.coefficient
        )
