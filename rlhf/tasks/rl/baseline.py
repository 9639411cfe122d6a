"""What the reference's own answers settle before step 1: the floor, the reward's scale, what ranks last."""

from collections.abc import Sequence
from dataclasses import asdict
from typing import Any

from rlhf.config import Config
from rlhf.config.schema import WHERE_TO_SAMPLE
from rlhf.core.findings import Kind
from rlhf.core.streams import Stream
from rlhf.guards.measures import summary
from rlhf.guards.reading import Reading
from rlhf.judge.judge import Judge
from rlhf.rewards.shaping import Calibration, demote, limit
from rlhf.rewards.total import Reward, Scores
from rlhf.rollout.distribution import Distribution
from rlhf.rollout.floor import default_floor

_SPELLING_SHARE = 0.1
"""A reference that spells a marker in this share of its answers was trained to end that way."""
_LOOP_SHARE = 0.5
"""Of an answer's words."""


class Baseline:
    """Measured again on each resume. Only the reward's scale is stored, and kept while it still applies."""

    def __init__(self, config: Config, judge: Judge) -> None:
        self._config, self.calibration = config, Calibration()
        generation, sampler, free = config.generation, judge.sampler, judge.reference_rollout
        self._floor_free = summary(free.stats)
        spelled = [
            marker
            for marker in sampler.vocabulary.markers
            if sum(marker in text for text in free.texts) >= _SPELLING_SHARE * len(free.texts)
        ]
        default = min(
            default_floor([a.content for a in free.stats], config.goal), generation.max_answer_tokens
        )
        self.floor = default if generation.min_answer_tokens is None else generation.min_answer_tokens
        self.distribution = Distribution(generation, sampler.backend.floor(self.floor, spelled))
        self.rollout = free
        """The reference's answers, sampled as the actor's will be."""
        if generation != free.distribution.settings or any(a.content < self.floor for a in free.stats):
            self.rollout = sampler.roll_out(
                sampler.reference, free.prompts, Stream.PROBE, 0, self.distribution
            )
        usual = self.rollout.readings
        self._cutoff_share = summary(self.rollout.stats)["cutoff_share"]
        self._least_content = max(1, default_floor([answer.stats.content for answer in usual], config.goal))
        self._most_marker_tokens = 2 * sorted(a.stats.marker_tokens for a in usual)[-1 - len(usual) // 10] + 4
        # Some tasks' answers are that regular, and then the reference's finished ones are too.
        regular = sorted(answer.looping for answer in usual if answer.stats.finished)[-2:-1]
        self._most_looping = max([_LOOP_SHARE, *((1 + share) / 2 for share in regular)])
        self._sampling = generation.model_dump(exclude=WHERE_TO_SAMPLE) | {
            "goal": config.goal.answer_words and config.goal.answer_words[0]
        }

    def calibrate(self, reward: Reward) -> Scores:
        reward.seed(0)
        scores = reward.score_answers(self.rollout.answers)
        self.calibration.observe(scores.total)
        return scores

    def calibrated(self, scores: Sequence[float]) -> list[float]:
        settings = self._config.reward
        self.calibration.observe(scores)
        if not settings.calibrate:
            return [limit(score, settings.clip) if settings.clip else score for score in scores]
        return [limit(self.calibration(score), settings.clip) for score in scores]

    def fault(self, answer: Reading) -> Kind | None:
        """Why the answer has to rank last, if it has to."""
        stats, guards, kind = answer.stats, self._config.guards, None
        is_stub = stats.content < self._least_content and not answer.is_closed
        if is_stub or stats.marker_tokens > self._most_marker_tokens:
            kind = "eos_collapse"
        elif answer.looping > self._most_looping:
            kind = "repetition"
        return kind if guards.enabled and kind not in guards.warn_only else None

    @property
    def holds_back_two_words(self) -> bool:
        return self.fault(Reading.of_text("", "two words")) is not None

    def held_back_for(self, answer: Reading) -> Kind | None:
        """Its fault, or that it ended as soon as the floor let it."""
        is_stretched = self.floor > (self._config.goal.answer_words or (1,))[0] and not answer.is_closed
        return self.fault(answer) or (
            "eos_collapse" if is_stretched and answer.stats.content <= self.floor else None
        )

    def with_penalties(
        self, signals: Sequence[float], answers: Sequence[Reading], tightness: int
    ) -> list[float]:
        cutoff = self._config.reward.cutoff_penalty
        if cutoff is None:  # a base model that never stops is not pushed toward stopping at once
            cutoff = 1 - self._cutoff_share
        signals = [s - cutoff * (not a.stats.finished) for s, a in zip(signals, answers, strict=True)]
        return demote(signals, [self.fault(answer) is not None for answer in answers], 1.0 + tightness)

    def summary(self) -> dict[str, Any]:
        scale = {"reward": self.calibration.mean, "reward_std": self.calibration.std}
        return {"floor": self.floor, **scale, **self._floor_free}

    def state_dict(self) -> dict[str, Any]:
        return {"calibration": asdict(self.calibration), "sampling": self._sampling}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        if all(self._sampling.get(key, value) == value for key, value in state["sampling"].items()):
            self.calibration = Calibration(**state["calibration"])
