"""One step's passes over its answers, for any algorithm."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from rlhf.algorithms.base import Algorithm, Experience, Minibatch, ScoredBatch, weights_of
from rlhf.algorithms.kl import approximate_kl
from rlhf.algorithms.losses import early_end_loss
from rlhf.core.streams import Stream
from rlhf.data.pretrain import TextBlocks
from rlhf.engine.base import Engine, Learner
from rlhf.loop.task import StepPlan
from rlhf.loop.updates import Updates
from rlhf.models import files
from rlhf.models.batch import Span, micro_batches
from rlhf.models.logits import cross_entropy
from rlhf.rollout.answer import replay_passes
from rlhf.rollout.distribution import Distribution
from rlhf.rollout.sampler import Rollout
from rlhf.tasks.inputs import Inputs
from rlhf.tasks.rl.batches import flat_groups, teaches
from rlhf.tasks.rl.off_policy import importance_weighted
from rlhf.tasks.rl.rates import Rates


class Updater:
    def __init__(self, inputs: Inputs, engine: Engine, actor: Learner, algorithm: Algorithm) -> None:
        config = self._config = inputs.config
        self._engine, self._ranks, self._actor, self._algorithm = engine, engine.ranks, actor, algorithm
        self.rates = Rates(config, actor, engine)
        self.pretraining_text: TextBlocks | None = None
        if config.pretrain.path:
            longest = config.data.max_prompt_tokens + config.generation.max_answer_tokens
            block = min(longest, files.context_length(actor.module.transformer.config) or longest)
            self.pretraining_text = engine.ranks.together(
                lambda: TextBlocks(config.pretrain, inputs.tokenizer, block, config.seed)
            )

    def update(
        self, rollout: Rollout, signals: Sequence[float], kl_coefficient: float, plan: StepPlan
    ) -> Updates:
        """An answer whose signal is not finite is left out."""
        config, learners = self._config, {"actor": self._actor, **self._algorithm.learners}
        updates = Updates(learners, self.rates.of_step(plan), self._engine.loss_scale, rollout.fault)
        scored = {row: signal for row, signal in enumerate(signals) if math.isfinite(signal)}
        if updates.fault or not scored:
            return updates
        flat = flat_groups(signals, config.answers_per_prompt)
        weights = dict.fromkeys(scored, 1.0) | self._thinned(flat, rollout, kl_coefficient, plan.step)
        own = _experiences(rollout, scored, weights)
        self._algorithm.begin(ScoredBatch(own, scored, [stat.kl for stat in rollout.stats], kl_coefficient))
        for rows in self._minibatches(list(scored), plan.step):
            tokens = sum(rollout.stats[row].tokens for row in rows)
            # One answer at least, so that the optimizer has a gradient and the sampler is still checked.
            trained = [row for row in rows if weights[row]] or rows[:1]
            minibatch = Minibatch([row for row in trained if row in own], len(rows), tokens)
            sums = self._algorithm.estimate(minibatch)
            mine = [own[row] for row in minibatch.own]
            read = sum(rollout.stats[row].tokens for row in trained)
            actor_sums, mismatch = self._actor_pass(mine, minibatch, rollout.distribution, read)
            sums |= actor_sums
            if self.pretraining_text is not None:
                sums["pretrain_loss"] = self._pretraining_pass(self.pretraining_text, rows, plan.step)
            figures = dict(zip(sums, self._ranks.sum(torch.stack(list(sums.values()))).tolist(), strict=True))
            if not updates.count:
                figures["logprob_mismatch"] = max(self._ranks.gather(float(mismatch)))
            elif figures["approximate_kl"] > (config.kl.early_stop or math.inf):
                updates.discard()
                break
            updates.apply(figures)
            if updates.fault:
                break
        if not updates.fault and teaches(signals, config.answers_per_prompt):
            taught = scored.keys() - {row for rows in flat for row in rows}
            self.rates.adapt(rollout, sorted(taught), updates, plan)
        return updates

    def _thinned(
        self, flat: list[list[int]], rollout: Rollout, kl_coefficient: float, step: int
    ) -> dict[int, float]:
        """The weights of the rows of flat groups, which teach nothing about the reward.

        They still carry the KL penalty, so a few stand for all, and the expected gradient stays as it is.
        """
        config, share = self._config, self._config.group.flat_share
        has_floor = rollout.distribution.floor.tokens > 0
        has_loss = kl_coefficient > 0 or config.ppo.entropy_bonus > 0 or has_floor
        draws = np.random.default_rng((config.seed, Stream.FLAT_GROUPS, step)).random(len(flat)).tolist()
        is_kept = [share == 1 or (has_loss and draw < share) for draw in draws]
        return {row: kept / share for rows, kept in zip(flat, is_kept, strict=True) for row in rows}

    def _minibatches(self, rows: list[int], step: int) -> Iterator[list[int]]:
        """Drawn from the whole batch, so that the updates do not depend on the number of ranks."""
        random = np.random.default_rng((self._config.seed, Stream.MINIBATCHES, step))
        count = min(self._config.ppo.minibatches, len(rows))
        for _ in range(self._config.ppo.epochs):
            yield from (sorted(part.tolist()) for part in np.array_split(random.permutation(rows), count))

    def _actor_pass(
        self, own: Sequence[Experience], minibatch: Minibatch, distribution: Distribution, tokens_read: int
    ) -> tuple[dict[str, Tensor], Tensor]:
        """This rank's sums, and its largest gap between a token's sampling and training log-probability."""
        actor, settings, tokens = self._actor, self._config.ppo, minibatch.tokens
        sums, mismatch = torch.zeros(3, device=actor.device), torch.zeros((), device=actor.device)
        answers = [item.answer for item in own]
        for indices, now in replay_passes(actor, answers, distribution, settings.entropy_bonus > 0):
            items = [own[index] for index in indices]
            if not items:
                actor.backward(now.logprobs.sum() * 0)
                continue
            drawn = [item.answer for item in items]
            logprobs = importance_weighted(now.logprobs, drawn, self._config.vllm.max_weight)
            loss, clipped = self._algorithm.policy_loss(items, logprobs, minibatch)
            if now.entropy is not None:
                weights = weights_of(items, [len(item.answer.tokens) for item in items])
                loss = loss - settings.entropy_bonus * (now.entropy * weights).sum()
            if self._config.guards.enabled and len(now.end_logits):
                reference_end_logits = torch.cat([item.reference.end_logits for item in items])
                weights = weights_of(items, [len(item.answer.floored) for item in items])
                loss = loss + (early_end_loss(now.end_logits, reference_end_logits) * weights).sum()
            actor.backward(loss / tokens)
            log_ratio = now.logprobs.detach() - torch.cat([item.answer.logprobs for item in items])
            strayed = approximate_kl(log_ratio).sum()
            sums += torch.stack([loss.detach() / tokens, strayed / tokens_read, clipped / tokens_read])
            mismatch = torch.maximum(mismatch, log_ratio.abs().max())
        return dict(zip(("actor_loss", "approximate_kl", "clip_share"), sums, strict=True)), mismatch

    def _pretraining_pass(self, text: TextBlocks, minibatch: list[int], step: int) -> Tensor:
        """One block of text for each answer."""
        actor, size = self._actor, self._config.train.batch_size
        blocks = text.take((step - 1) * size, size)
        tokens = sum(len(blocks[row]) - 1 for row in minibatch)
        own = [blocks[row] for row in self._ranks.share(minibatch)]
        total = torch.zeros((), device=actor.device)
        for indices, batch in micro_batches(actor, [Span(block[:-1], 0) for block in own]):
            read = cross_entropy([target for index in indices for target in own[index][1:]], actor.device)
            loss = actor(replace(batch, read=read)).sum() / tokens
            actor.backward(self._config.pretrain.coefficient * loss)
            total += loss.detach()
        return total


def _experiences(
    rollout: Rollout, signals: dict[int, float], weights: dict[int, float]
) -> dict[int, Experience]:
    own = {}
    for index, row in enumerate(rollout.rows):
        if row in signals:
            own[row] = Experience(rollout.answers[index], signals[row], weights[row])
            if rollout.reference:
                own[row].reference = rollout.reference[index]
    return own
