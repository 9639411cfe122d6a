"""The run's reward: a weighted sum of its sources, over all ranks."""

import math
import random
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch

from rlhf.config import Config
from rlhf.config.reward import RewardSource
from rlhf.core.streams import Stream
from rlhf.data.prompt import Prompt
from rlhf.engine.base import Engine, Placed
from rlhf.models import files
from rlhf.rewards.function import FunctionReward
from rlhf.rewards.reward_model import ModelReward
from rlhf.rewards.service import ServiceReward
from rlhf.rewards.source import Context, Source, Watched
from rlhf.rollout.answer import Answer


def _local(kind: Callable[[RewardSource, Context], Source]) -> Callable[..., Source]:
    """For a source that is built with no collective call."""
    return lambda settings, config, engine, context: engine.ranks.together(
        lambda: Watched(
            kind(settings, context), _name(settings), context, settings.time_limit or config.reward.time_limit
        )
    )


_KINDS: dict[str, Callable[..., Source]] = {
    "model": lambda settings, config, engine, context: ModelReward(settings, config, engine, context.note),
    "function": _local(FunctionReward),
    "url": _local(ServiceReward),
}
"""By the key that selects each in the config."""


@dataclass(frozen=True)
class Scores:
    total: list[float]
    """NaN for an answer that got no usable score."""
    parts: dict[str, list[float | None]]
    """To be logged, by name: the unweighted parts of a sum, and the figures that functions report."""
    sources: dict[str, list[float]] = field(default_factory=dict)
    """The unweighted scores of each part, by name, also where there is only one. NaN is no score."""

    def of_answer(self, index: int) -> dict[str, Any]:
        return {"reward": self.total[index], "rewards": {n: own[index] for n, own in self.sources.items()}}


class Reward:
    def __init__(self, config: Config, engine: Engine, note: Callable[[str], None]) -> None:
        self._ranks, self._seed = engine.ranks, config.seed
        self._is_sum = bool(config.reward.sum)
        self._scale = config.reward.weight if self._is_sum else 1.0
        self._sources: dict[str, tuple[float, Source]] = {}
        self.models: list[Placed] = []
        tokenizer = partial(files.load_tokenizer, config.actor.model, config.actor.special_tokens)
        self._context = Context(note, tokenizer, steps=config.train.steps)
        for number, settings in enumerate(config.reward.sources, 1):
            build = next(build for key, build in _KINDS.items() if getattr(settings, key))
            source = build(settings, config, engine, self._context)
            if isinstance(source, ModelReward):
                self.models.append(source.model)
            name = _name(settings)
            self._sources[f"{name}_{number}" if name in self._sources else name] = (settings.weight, source)

    def expect(self, steps: int, unread_columns: Sequence[str]) -> None:
        """What follows from the data: the run's length, and the columns that the actor does not read."""
        self._context.steps = steps
        sources = [source for _, source in self._sources.values()]
        if unread := [repr(name) for name in unread_columns if not any(s.reads(name) for s in sources)]:
            self._context.note(
                f"The actor does not read, and no reward asks for, the data's {', '.join(unread)}."
            )

    def readings(self, prompts: Sequence[Prompt], answer: str) -> dict[str, list[str]]:
        """Exactly what each reward model would read."""
        return {
            name: [source.reading(prompt, answer) for prompt in prompts]
            for name, (_, source) in self._sources.items()
            if isinstance(source, ModelReward)
        }

    def seed(self, step: int) -> None:
        """A reward function that draws random numbers then draws the same ones after a resume."""
        self._context.steps_done = max(0, step - 1)
        sequence = np.random.SeedSequence((self._seed, Stream.REWARD, step, self._ranks.rank))
        value = int(sequence.generate_state(1)[0])
        random.seed(value)
        np.random.seed(value)
        torch.manual_seed(value)

    def score_answers(self, own: Sequence[Answer]) -> Scores:
        return self.score([a.prompt for a in own], [a.text for a in own], [a.tokens for a in own])

    def score_texts(self, prompts: Sequence[Prompt], texts: Sequence[str], tokenizer: Any) -> Scores:
        """Takes the whole batch on every rank. A rank with no share of it scores a copy."""
        rows = self._ranks.share([index % len(texts) for index in range(max(len(texts), self._ranks.size))])
        tokens = [tokenizer.encode(texts[row], add_special_tokens=False) for row in rows]
        scores = self.score([prompts[row] for row in rows], [texts[row] for row in rows], tokens)
        sources = {name: own[: len(texts)] for name, own in scores.sources.items()}
        return Scores(scores.total[: len(texts)], {}, sources)

    def score(self, prompts: Sequence[Prompt], texts: Sequence[str], tokens: Sequence[list[int]]) -> Scores:
        """Takes this rank's share, and returns the scores of the whole batch. Collective."""
        parts: dict[str, list[float | None]] = {}
        figures: dict[str, list[float | None]] = {}
        for name, (_, source) in self._sources.items():
            self._context.figures = {}
            own = self._ranks.together(partial(source.score, prompts, texts, tokens))
            parts[name] = self._ranks.join(own)
            for reported in self._ranks.gather(self._context.figures):
                for figure, values in reported.items():
                    figures.setdefault(f"{name}/{figure}" if self._is_sum else figure, []).extend(values)
        weights = list(self.weights.values())
        total = [_weighted(scores, weights) for scores in zip(*parts.values(), strict=True)]
        sources = {name: [_weighted([score], [1.0]) for score in own] for name, own in parts.items()}
        return Scores(total, (parts if self._is_sum else {}) | figures, sources)

    @property
    def weights(self) -> dict[str, float]:
        return {name: self._scale * weight for name, (weight, _) in self._sources.items()}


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
