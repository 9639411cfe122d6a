"""The run's reward: a weighted sum of its sources, over all ranks."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from rlhf.config import Config
from rlhf.config.reward import RewardSource
from rlhf.data.prompt import Prompt
from rlhf.engine.base import Engine, Placed
from rlhf.models.reward import ModelReward
from rlhf.rewards.function import FunctionReward
from rlhf.rewards.service import ServiceReward
from rlhf.rewards.source import Source


@dataclass(frozen=True)
class Scores:
    total: list[float]
    """NaN for an answer that got no usable score."""
    parts: dict[str, list[float | None]]
    """Unweighted, by name; empty unless the reward is a sum."""


class Reward:
    def __init__(self, config: Config, engine: Engine, note: Callable[[str], None]) -> None:
        self._ranks = engine.ranks
        self._is_sum = bool(config.reward.sum)
        self._scale = config.reward.weight if self._is_sum else 1.0
        self._sources: dict[str, tuple[float, Source]] = {}
        self.models: list[Placed] = []
        for number, settings in enumerate(config.reward.sources, 1):
            source: Source
            if settings.model:
                source = ModelReward(settings, config, engine, note)
                self.models.append(source.model)
            else:
                source = self._ranks.together(partial(_without_model, settings))
            name = _name(settings)
            self._sources[f"{name}_{number}" if name in self._sources else name] = (settings.weight, source)

    def score(self, prompts: Sequence[Prompt], texts: Sequence[str], tokens: Sequence[list[int]]) -> Scores:
        """Takes this rank's share, and returns the scores of the whole batch. Collective."""
        parts = {
            name: self._ranks.join(self._ranks.together(partial(source.score, prompts, texts, tokens)))
            for name, (_, source) in self._sources.items()
        }
        weights = [self._scale * weight for weight, _ in self._sources.values()]
        total = [_weighted(scores, weights) for scores in zip(*parts.values(), strict=True)]
        return Scores(total, parts if self._is_sum else {})


def _without_model(settings: RewardSource) -> Source:
    return FunctionReward(settings) if settings.function else ServiceReward(settings)


def _weighted(scores: Sequence[float | None], weights: Sequence[float]) -> float:
    """As in TRL, a part that returns None does not apply to that answer."""
    terms = [weight * score for score, weight in zip(scores, weights, strict=True) if score is not None]
    return sum(terms) if terms and math.isfinite(sum(terms)) else math.nan


def _name(settings: RewardSource) -> str:
    if settings.name:
        return settings.name
    if isinstance(settings.function, str):
        return settings.function.rpartition(":")[2]
    if settings.function:
        return getattr(settings.function, "__name__", "function")
    return Path(settings.model).name if settings.model else "service"
