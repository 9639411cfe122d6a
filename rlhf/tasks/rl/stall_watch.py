"""Gathers what `guards/stalls.py` needs, and asks it at the steps where it can first tell."""

from collections.abc import Mapping, Sequence
from statistics import fmean

from rlhf.config import Config
from rlhf.core.findings import Finding
from rlhf.engine.base import Placed
from rlhf.engine.ranks import Ranks
from rlhf.guards import stalls
from rlhf.loop.task import StepPlan
from rlhf.loop.updates import Updates
from rlhf.rollout.sampler import Rollout
from rlhf.tasks.rl import movement


class StallWatch:
    """Every method is collective."""

    def __init__(self, config: Config, actor: Placed, ranks: Ranks, usual: Rollout, last_step: int) -> None:
        """The actor has to hold its starting weights. `usual` are the reference's answers."""
        self._config, self._actor, self._ranks, self._last_step = config, actor, ranks, last_step
        self.variation, self._is_due = stalls.Variation(), False
        self._distribution = usual.distribution
        self._answers = movement.answers_in(usual, range(movement.ANSWERS))
        self._tokens = fmean(stats.tokens for stats in usual.stats[: movement.ANSWERS])
        if config.reference.model is None:
            self._at_start = [answer.logprobs for answer in self._answers]
        else:
            self._at_start = movement.read_logprobs(actor, self._answers, self._distribution)

    def observe(
        self, plan: StepPlan, parts: Mapping[str, Sequence[float]], has_taught: bool, updates: Updates
    ) -> list[Finding]:
        config, variation, findings = self._config, self.variation, list[Finding]()
        variation.observe(parts)
        variation.has_taught |= has_taught
        if plan.position < stalls.DEAD_AFTER_ANSWERS and (
            plan.position + config.train.batch_size >= stalls.DEAD_AFTER_ANSWERS
            or plan.step == self._last_step
        ):
            findings += stalls.dead_reward(variation, config, plan.step)
        # A tightened run is held still on purpose, and a fault has a finding of its own.
        self._is_due |= plan.step == stalls.step_to_have_moved_by(config.train.warmup_steps)
        if self._is_due and updates.count and not plan.tightness:
            self._is_due = False
            moved = movement.kl_since(
                self._at_start, self._actor, self._answers, self._distribution, self._ranks
            )
            rounding = updates.figures["approximate_kl"][0] * self._tokens
            findings += stalls.not_learning(variation, config, plan.step, moved, rounding)
        return findings
