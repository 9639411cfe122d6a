"""What the reference's own answers settle before step 1: the floor, the reward's scale, and the norms."""

from collections.abc import Sequence
from dataclasses import asdict
from typing import Any

from rlhf.config import Config
from rlhf.data.prompt import Prompt
from rlhf.guards.health import AnswerStats, Health, Norms
from rlhf.guards.policy import Policy
from rlhf.judge.probe import Probe
from rlhf.rewards.junk import RewardProfile, profile_reward
from rlhf.rewards.shaping import Calibration, demote, limit
from rlhf.rewards.total import Reward
from rlhf.rollout.content import Vocabulary
from rlhf.rollout.distribution import Distribution
from rlhf.rollout.floor import Floor, default_floor
from rlhf.rollout.sampler import Rollout

_SPELLING_SHARE = 0.1
"""A reference that spells a marker in this share of its answers was trained to end that way."""


class Baseline:
    """Empty until it is measured or loaded."""

    def __init__(self, config: Config, vocabulary: Vocabulary) -> None:
        self._config, self._vocabulary = config, vocabulary
        self.calibration = Calibration()

    def measure(self, probe: Probe, reward: Reward, junk_pairs: int) -> tuple[Rollout, RewardProfile | None]:
        """Returns the answers that it was measured on, and how the reward scores junk beside them."""
        rollout, generation = probe.reference(), self._config.generation
        self._floor_free = Health.of(rollout.stats).summary()
        spelled = [
            marker
            for marker in self._vocabulary.markers
            if sum(marker in text for text in rollout.texts) >= _SPELLING_SHARE * len(rollout.texts)
        ]
        self._set_floor(default_floor([answer.content for answer in rollout.stats]), spelled)
        if generation.top_k or generation.top_p < 1 or any(a.content < self.floor for a in rollout.stats):
            rollout = probe.sample(probe.sampler.reference, 0, self.distribution)
        self._set_answers(rollout.stats)
        scores = reward.score_answers(rollout.answers).total
        self.calibration.observe(scores)

        def score_junk(prompts: Sequence[Prompt], texts: Sequence[str]) -> list[float]:
            return reward.score_texts(prompts, texts, self._vocabulary.tokenizer)

        return rollout, profile_reward(score_junk, rollout.prompts, rollout.texts, scores, junk_pairs)

    def calibrated(self, scores: Sequence[float]) -> list[float]:
        settings = self._config.reward
        self.calibration.observe(scores)
        if not settings.calibrate:
            return [limit(score, settings.clip) if settings.clip else score for score in scores]
        return [limit(self.calibration(score), settings.clip) for score in scores]

    def with_penalties(
        self, signals: Sequence[float], answers: Sequence[AnswerStats], policy: Policy
    ) -> list[float]:
        cutoff = self._config.reward.cutoff_penalty
        if cutoff is None:  # a base model that never stops is not pushed toward stopping at once
            cutoff = sum(answer.finished for answer in self._answers) / len(self._answers)
        signals = [s - cutoff * (not answer.finished) for s, answer in zip(signals, answers, strict=True)]
        if not self._config.guards.enabled:
            return signals
        norms = Norms.of(self._answers, strict=policy.ever_tightened)
        return demote(signals, [norms.is_degenerate(answer) for answer in answers], policy.degenerate_penalty)

    def summary(self) -> dict[str, Any]:
        scale = {"reward": self.calibration.mean, "reward_std": self.calibration.std}
        return {"floor": self.floor, **scale, **self._floor_free}

    def state_dict(self) -> dict[str, Any]:
        return {
            "floor": self.floor,
            "spelled_markers": self._spelled_markers,
            "answers": [asdict(answer) for answer in self._answers],
            "floor_free": self._floor_free,
            "calibration": asdict(self.calibration),
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._set_floor(state["floor"], state["spelled_markers"])
        self._set_answers([AnswerStats(**answer) for answer in state["answers"]])
        self._floor_free, self.calibration = state["floor_free"], Calibration(**state["calibration"])

    def _set_floor(self, default: int, spelled_markers: list[str]) -> None:
        generation = self._config.generation
        self.floor = default if generation.min_answer_tokens is None else generation.min_answer_tokens
        self._spelled_markers = spelled_markers
        self.distribution = Distribution(generation, Floor(self._vocabulary, self.floor, spelled_markers))

    def _set_answers(self, under_the_floor: list[AnswerStats]) -> None:
        self._answers, self.health = under_the_floor, Health.of(under_the_floor)
