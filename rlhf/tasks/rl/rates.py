"""A step's learning rates, and under `auto` the measurement that sets those of the next."""

import math
from collections.abc import Sequence
from statistics import fmean

import torch

from rlhf.algorithms.rate import RateController
from rlhf.config import Config
from rlhf.engine.base import Engine, Placed
from rlhf.loop.task import StepPlan
from rlhf.loop.updates import Updates
from rlhf.rollout.sampler import Rollout
from rlhf.tasks.rl import movement

_ROUNDING_KL = 8
"""The least KL a token that rounding makes of a changed model, in squares of the type's epsilon."""


class Rates:
    def __init__(self, config: Config, actor: Placed, engine: Engine) -> None:
        self._config, self._actor, self._ranks = config, actor, engine.ranks
        self._least_rounding = _ROUNDING_KL * torch.finfo(engine.dtype).eps ** 2
        self._is_auto = config.actor.learning_rate == "auto"
        self.controller = RateController()

    def of_step(self, plan: StepPlan) -> dict[str, float]:
        config, actor = self._config, self._unscheduled
        critic = actor if config.critic_follows_actor else config.critic_learning_rate
        return {"actor": plan.learning_rate_factor * actor, "critic": plan.learning_rate_factor * critic}

    def adapt(self, rollout: Rollout, taught: Sequence[int], updates: Updates, plan: StepPlan) -> None:
        """After the step's updates. Collective.

        It reads only the rows that `taught` something: where all answers agree, no rate seems to move them.
        """
        if not (self._is_auto and taught and updates.count and self.controller.is_due(plan.step)):
            return
        rows = set(taught[:: math.ceil(len(taught) / movement.ANSWERS)])
        answers = movement.answers_in(rollout, rows)
        before = [answer.logprobs for answer in answers]
        moved = movement.kl_since(before, self._actor, answers, rollout.distribution, self._ranks)
        # Before any update the two policies were one, so what they differed by then is rounding.
        a_token = max(updates.figures["approximate_kl"][0], self._least_rounding)
        rounding = a_token * fmean(rollout.stats[row].tokens for row in rows)
        updates.figures["step_kl"].append(max(0.0, moved - rounding))
        rate = self._unscheduled
        self.controller.observe(moved - rounding, rounding, rate, plan.learning_rate_factor)
        if plan.tightness:  # a collapsing policy moves little, and a rise would undo what the guards did
            self.controller.rate = min(rate, self._unscheduled)

    @property
    def _unscheduled(self) -> float:
        actor = self._config.actor
        return self.controller.present(is_lora=actor.lora_rank > 0) if self._is_auto else actor.rate
