"""The actor against the reference on held-out prompts, with no floor."""

import math
from collections import defaultdict
from functools import cached_property
from statistics import fmean, pstdev
from typing import Any

from rlhf.core.streams import Stream
from rlhf.data.prompts import PromptSet
from rlhf.engine.base import Placed
from rlhf.guards.health import Figure, Health
from rlhf.rewards.total import Reward
from rlhf.rollout.sampler import Rollout, Sampler

_EXAMPLES = 4


class Evaluator:
    def __init__(self, sampler: Sampler, reward: Reward, prompts: PromptSet, answers: int) -> None:
        self._sampler, self._reward = sampler, reward
        self._held_out = bool(prompts.held_out)
        source = prompts.held_out or prompts.train
        self._prompts = [source[index % len(source)] for index in range(sampler.whole_batch(answers))]

    def evaluate(self, actor: Placed) -> tuple[dict[str, Any], Rollout]:
        (before, old), (after, new) = self.reference, self._answer(actor)
        scored = [index for index in range(len(new)) if math.isfinite(old[index] + new[index])]
        spread = pstdev(old[index] for index in scored) if scored else math.nan
        reward, reference_reward = (self._figure(scores, scored) for scores in (new, old))
        change = self._figure([a - b for a, b in zip(new, old, strict=True)], scored)
        wins = self._figure([(a > b) + (a == b) / 2 for a, b in zip(new, old, strict=True)], scored)
        health = Health.of(after.stats)
        changed_first = sorted(range(len(new)), key=lambda index: after.texts[index] == before.texts[index])
        summary = {
            "answers": len(scored),
            "held_out": self._held_out,
            "actor": {"reward": reward.mean, "reward_interval": _interval(reward), **health.summary()},
            "reference": {
                "reward": reference_reward.mean,
                "reward_interval": _interval(reference_reward),
                "reward_std": spread,
                **Health.of(before.stats).summary(),
            },
            "gain": change.mean / spread if spread else math.nan,
            "gain_interval": [end / spread if spread else math.nan for end in _interval(change)],
            "win_rate": wins.mean,
            "kl": health.kl.mean,
            "examples": [
                {"prompt": self._prompts[i].text, "before": before.texts[i], "after": after.texts[i]}
                for i in changed_first[:_EXAMPLES]
            ],
        }
        return summary, after

    @cached_property
    def reference(self) -> tuple[Rollout, list[float]]:
        return self._answer(self._sampler.reference)

    def _answer(self, model: Placed) -> tuple[Rollout, list[float]]:
        rollout = self._sampler.roll_out(model, self._prompts, Stream.EVALUATION, 0)
        return rollout, self._reward.score_answers(rollout.answers).total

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
