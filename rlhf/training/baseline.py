"""What the reference's own answers settle before step 1: the floor, the reward's scale, and the norms."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass
from functools import partial
from typing import Any

from rlhf.config import Config
from rlhf.data.prompt import Prompt
from rlhf.guards.health import AnswerStats, Health, Norms
from rlhf.guards.policy import Policy
from rlhf.ppo.scores import Calibration, demote, limit
from rlhf.rewards.probe import RewardProfile, profile_reward
from rlhf.rollout.distribution import Distribution
from rlhf.rollout.floor import Floor, default_floor
from rlhf.training.parts import Parts
from rlhf.training.probe import Probe
from rlhf.training.rollouts import Rollout, score

_SPELLING_SHARE = 0.1
"""A reference that spells a marker in this share of its answers was trained to end that way."""


@dataclass
class Baseline:
    floor: int
    spelled_markers: list[str]
    answers: list[AnswerStats]
    """The reference's, under the floor."""
    floor_free: dict[str, float]
    calibration: Calibration

    def distribution(self, parts: Parts) -> Distribution:
        return Distribution(
            parts.config.generation, Floor(parts.vocabulary, self.floor, self.spelled_markers)
        )

    def calibrated(self, scores: Sequence[float], config: Config) -> list[float]:
        self.calibration.observe(scores)
        if not config.reward.calibrate:
            return [limit(s, config.reward.clip) if config.reward.clip else s for s in scores]
        return [limit(self.calibration(score), config.reward.clip) for score in scores]

    def with_penalties(
        self,
        signals: Sequence[float],
        answers: Sequence[AnswerStats],
        config: Config,
        policy: Policy,
    ) -> list[float]:
        # A base model that never stops is not pushed toward stopping at once.
        cutoff = config.reward.cutoff_penalty
        if cutoff is None:
            cutoff = sum(answer.finished for answer in self.answers) / len(self.answers)
        signals = [
            signal - cutoff * (not answer.finished) for signal, answer in zip(signals, answers, strict=True)
        ]
        if not config.guards.enabled:
            return signals
        norms = Norms.of(self.answers, strict=policy.ever_tightened)
        return demote(signals, [norms.is_degenerate(answer) for answer in answers], policy.degenerate_penalty)

    def summary(self) -> dict[str, Any]:
        scale = {"reward": self.calibration.mean, "reward_std": self.calibration.std}
        return {"floor": self.floor, **scale, **self.floor_free}

    def state_dict(self) -> dict[str, Any]:
        return asdict(self)

    @classmethod
    def from_state(cls, state: dict[str, Any]) -> "Baseline":
        answers = [AnswerStats(**answer) for answer in state["answers"]]
        return cls(**{**state, "answers": answers, "calibration": Calibration(**state["calibration"])})


def measure_baseline(
    parts: Parts, probe: Probe, junk_pairs: int
) -> tuple[Baseline, Rollout, RewardProfile | None]:
    """Also returns the answers it was measured on, and how the reward scores junk beside them."""
    rollout = free = probe.reference()
    floor = parts.config.generation.min_answer_tokens
    if floor is None:
        floor = default_floor([answer.content for answer in free.stats])
    spelled = [
        marker
        for marker in parts.vocabulary.markers
        if sum(marker in text for text in free.texts) >= _SPELLING_SHARE * len(free.texts)
    ]
    baseline = Baseline(floor, spelled, free.stats, Health.of(free.stats).summary(), Calibration())
    generation = parts.config.generation
    if generation.top_k or generation.top_p < 1 or any(answer.content < floor for answer in free.stats):
        rollout = probe.sample(parts.reference, 0, baseline.distribution(parts))
        baseline.answers = rollout.stats
    scores = score(parts, rollout).total
    baseline.calibration.observe(scores)
    profile = profile_reward(partial(_score_texts, parts), rollout.prompts, rollout.texts, scores, junk_pairs)
    return baseline, rollout, profile


def _score_texts(parts: Parts, prompts: Sequence[Prompt], texts: Sequence[str]) -> list[float]:
    ranks, count = parts.engine.ranks, len(prompts)
    rows = ranks.share([index % count for index in range(max(count, ranks.size))])
    tokens = [parts.vocabulary.tokenizer.encode(texts[row], add_special_tokens=False) for row in rows]
    return parts.reward.score([prompts[row] for row in rows], [texts[row] for row in rows], tokens).total[
        :count
    ]
