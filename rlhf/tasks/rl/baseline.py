"""What the reference's own answers settle before step 1: the floor, the reward's scale, and the norms."""

from collections.abc import Sequence
from dataclasses import asdict
from typing import Any

from rlhf.config import Config
from rlhf.core.findings import Kind
from rlhf.core.streams import Stream
from rlhf.guards.health import AnswerStats, Health, Norms
from rlhf.guards.policy import Policy
from rlhf.judge.judge import Judge
from rlhf.rewards.shaping import Calibration, demote, limit
from rlhf.rewards.total import Reward
from rlhf.rollout.distribution import Distribution
from rlhf.rollout.floor import Floor, default_floor

_SPELLING_SHARE = 0.1
"""A reference that spells a marker in this share of its answers was trained to end that way."""
_LEAST_RISK = 0.25
"""Of ending below the floor. Every answer has some, and equal rewards in a group have to stay equal."""


class Baseline:
    """Measured again on each resume. Only the reward's scale is stored, and kept while it still applies."""

    def __init__(self, config: Config, judge: Judge) -> None:
        self._config, self.calibration = config, Calibration()
        generation, sampler, free = config.generation, judge.sampler, judge.reference_rollout
        self._floor_free = Health.of(free.stats).summary()
        spelled = [
            marker
            for marker in sampler.vocabulary.markers
            if sum(marker in text for text in free.texts) >= _SPELLING_SHARE * len(free.texts)
        ]
        default = min(
            default_floor([a.content for a in free.stats], config.goal), generation.max_answer_tokens
        )
        self.floor = default if generation.min_answer_tokens is None else generation.min_answer_tokens
        self.distribution = Distribution(generation, Floor(sampler.vocabulary, self.floor, spelled))
        self.rollout = free
        """The reference's answers, sampled as the actor's will be."""
        if generation != free.distribution.settings or any(a.content < self.floor for a in free.stats):
            self.rollout = sampler.roll_out(
                sampler.reference, free.prompts, Stream.PROBE, 0, self.distribution
            )
        self.health = Health.of(self.rollout.stats)
        self._charges_early_ends = True
        self._sampling = generation.model_dump() | {
            "goal": config.goal.answer_words and config.goal.answer_words[0]
        }

    def calibrate(self, reward: Reward) -> list[float]:
        reward.seed(0)
        scores = reward.score_answers(self.rollout.answers).total
        self.calibration.observe(scores)
        return scores

    def calibrated(self, scores: Sequence[float]) -> list[float]:
        settings = self._config.reward
        self.calibration.observe(scores)
        if not settings.calibrate:
            return [limit(score, settings.clip) if settings.clip else score for score in scores]
        return [limit(self.calibration(score), settings.clip) for score in scores]

    def faults(self, answers: Sequence[AnswerStats], strict: bool) -> list[Kind | None]:
        """For each answer, why it has to rank last."""
        guards, norms = self._config.guards, Norms.of(self.rollout.stats, self._config.goal, strict)
        return [
            kind if guards.enabled and kind not in guards.warn_only else None
            for kind in map(norms.fault, answers)
        ]

    def with_penalties(
        self, signals: Sequence[float], answers: Sequence[AnswerStats], policy: Policy
    ) -> list[float]:
        cutoff = self._config.reward.cutoff_penalty
        if cutoff is None:  # a base model that never stops is not pushed toward stopping at once
            cutoff = 1 - self.health.cutoff.mean
        signals = [s - cutoff * (not answer.finished) for s, answer in zip(signals, answers, strict=True)]
        guards = self._config.guards
        if self._charges_early_ends and guards.enabled and "eos_collapse" not in guards.warn_only:
            # Once the floor is gone, such an answer may well end where only the floor kept it going.
            risks = [answer.early_end * (answer.early_end > _LEAST_RISK) for answer in answers]
            signals = [s - 2 * policy.degenerate_penalty * r for s, r in zip(signals, risks, strict=True)]
        degenerate = [fault is not None for fault in self.faults(answers, policy.ever_tightened)]
        return demote(signals, degenerate, policy.degenerate_penalty)

    def summary(self) -> dict[str, Any]:
        scale = {"reward": self.calibration.mean, "reward_std": self.calibration.std}
        return {"floor": self.floor, **scale, **self._floor_free}

    def state_dict(self) -> dict[str, Any]:
        return {
            "calibration": asdict(self.calibration),
            "sampling": self._sampling,
            "charges_early_ends": self._charges_early_ends,
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._charges_early_ends = state["charges_early_ends"]
        if all(self._sampling.get(key, value) == value for key, value in state["sampling"].items()):
            self.calibration = Calibration(**state["calibration"])
