"""The actor against the reference on held-out prompts, with no floor."""

import math
from collections import defaultdict
from functools import cached_property
from statistics import fmean, pstdev
from typing import Any

from rlhf.core.errors import RewardError
from rlhf.core.streams import Stream
from rlhf.data.prompts import PromptSet
from rlhf.engine.base import Placed
from rlhf.guards.health import Figure, Health
from rlhf.rewards.total import Reward
from rlhf.rollout.sampler import Rollout, Sampler

_EXAMPLES = 4


class Evaluator:
    def __init__(self, sampler: Sampler, rewards: list[Reward], prompts: PromptSet, answers: int) -> None:
        """`rewards` holds the trained one, and perhaps a second opinion."""
        self._sampler, self._rewards = sampler, rewards
        self._reference_scores: dict[Reward, list[float]] = {}
        self._held_out = bool(prompts.held_out)
        source = prompts.held_out or prompts.train
        self._prompts = [source[index % len(source)] for index in range(sampler.whole_batch(answers))]

    def evaluate(self, actor: Placed) -> dict[str, Any]:
        before, after = self._reference, self._answer(actor)
        trained, *others = self._rewards
        summary, second = self._compare(trained, after), None
        for reward in others:
            try:
                second = self._compare(reward, after) | {"error": None}
            except RewardError as error:  # training does not need it, and so goes on
                second = self._summarise([], []) | {"error": str(error)}
        health = Health.of(after.stats)
        summary["actor"] |= health.summary()
        summary["reference"] |= Health.of(before.stats).summary()
        changed_first = sorted(range(len(self._prompts)), key=lambda i: after.texts[i] == before.texts[i])
        return summary | {
            "held_out": self._held_out,
            "kl": health.kl.mean,
            "second_opinion": second,
            "examples": [
                {"prompt": self._prompts[i].text, "before": before.texts[i], "after": after.texts[i]}
                for i in changed_first[:_EXAMPLES]
            ],
        }

    @cached_property
    def _reference(self) -> Rollout:
        return self._answer(self._sampler.reference)

    def _answer(self, model: Placed) -> Rollout:
        return self._sampler.roll_out(model, self._prompts, Stream.EVALUATION, 0)

    def _compare(self, reward: Reward, after: Rollout) -> dict[str, Any]:
        def scores(rollout: Rollout) -> list[float]:
            reward.seed(0)  # the same for both sides, at any step
            return reward.score_answers(rollout.answers).total

        if reward not in self._reference_scores:
            self._reference_scores[reward] = scores(self._reference)
        return self._summarise(self._reference_scores[reward], scores(after))

    def _summarise(self, old: list[float], new: list[float]) -> dict[str, Any]:
        scored = [index for index in range(len(new)) if math.isfinite(old[index] + new[index])]
        spread = pstdev(old[index] for index in scored) if scored else math.nan
        reward, reference_reward = (self._figure(scores, scored) for scores in (new, old))
        change = self._figure([a - b for a, b in zip(new, old, strict=True)], scored)
        wins = self._figure([(a > b) + (a == b) / 2 for a, b in zip(new, old, strict=True)], scored)
        return {
            "answers": len(scored),
            "actor": {"reward": reward.mean, "reward_interval": _interval(reward)},
            "reference": {
                "reward": reference_reward.mean,
                "reward_interval": _interval(reference_reward),
                "reward_std": spread,
            },
            "gain": change.mean / spread if spread else math.nan,
            "gain_interval": [end / spread if spread else math.nan for end in _interval(change)],
            "raw_gain": change.mean,
            "raw_gain_interval": _interval(change),
            "win_rate": wins.mean,
        }

    def _figure(self, values: list[float], rows: list[int]) -> Figure:
        """Answers to one prompt are not independent, so the error is at least that between prompts."""
        if not rows:
            return Figure(math.nan, math.nan)
        by_prompt = defaultdict(list)
        for row in rows:
            by_prompt[self._prompts[row].text].append(values[row])
        overall = Figure.of([values[row] for row in rows])
        between = (
            Figure.of([fmean(group) for group in by_prompt.values()]).error if len(by_prompt) > 1 else 0.0
        )
        return Figure(overall.mean, max(overall.error, between))


def _interval(figure: Figure) -> list[float]:
    """95%, by the normal approximation."""
    return [figure.mean - 1.96 * figure.error, figure.mean + 1.96 * figure.error]
