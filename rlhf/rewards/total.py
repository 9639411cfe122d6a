"""The run's reward: a weighted sum of its sources, over all ranks."""

import math
import random
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial
from itertools import groupby
from pathlib import Path
from threading import Lock
from typing import Any

import numpy as np
import torch

from rlhf.config import Config
from rlhf.config.reward import RewardSource
from rlhf.core.errors import RewardError
from rlhf.core.streams import Stream
from rlhf.data.prompt import Prompt
from rlhf.engine.base import Engine, Placed
from rlhf.guards.monitor import SKIPPED_ANSWERS
from rlhf.models import files
from rlhf.rewards.ahead import Ahead
from rlhf.rewards.function import FunctionReward
from rlhf.rewards.llm_judge import Group, JudgeReward
from rlhf.rewards.reward_model import ModelReward
from rlhf.rewards.schedule import Outcome, Part, Schedule, Work
from rlhf.rewards.service import ServiceReward
from rlhf.rewards.skips import Skips
from rlhf.rewards.source import Batch, Context, Failure, Score, Source
from rlhf.rollout.answer import Answer


def _local(kind: Callable[[RewardSource, Context], Source]) -> Callable[..., Source]:
    """For a source that is built with no collective call."""
    return lambda settings, config, engine, context: engine.ranks.together(lambda: kind(settings, context))


_KINDS: dict[str, Callable[..., Source]] = {
    "model": lambda settings, config, engine, context: ModelReward(settings, config, engine, context.note),
    "function": _local(FunctionReward),
    "url": _local(ServiceReward),
    "judge": _local(JudgeReward),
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
        reward = config.reward
        self._ranks, self._seed, self._note = engine.ranks, config.seed, note
        self._is_sum, self._group_size = bool(reward.sum), config.answers_per_prompt
        self._scale = reward.weight if self._is_sum else 1.0
        self._step = self._latest_step = 0
        section = "eval.reward" if reward is config.eval.reward else "reward"
        tokenizer = partial(files.load_tokenizer, config.actor.model, config.actor.special_tokens)
        self._parts: list[Part] = []
        turn = Lock()
        for number, settings in enumerate(reward.sources, 1):
            context = Context(note, tokenizer, section, reward.on_error == "skip", seed=config.seed)
            context.steps = config.train.steps
            build = next(build for key, build in _KINDS.items() if getattr(settings, key))
            source, name = build(settings, config, engine, context), _name(settings)
            if name in self.weights:
                name = f"{name}_{number}"
            limits = settings.time_limit or reward.time_limit, settings.concurrency or reward.concurrency
            self._parts.append(Part(name, settings, source, context, *limits, turn))
        self.models: list[Placed] = [p.source.model for p in self._parts if isinstance(p.source, ModelReward)]
        self._schedule = Schedule(self._parts, reward.concurrency, engine.ranks, note)
        self._ahead = Ahead(self._parts, note) if config.train.steps_ahead else None
        self._skips = Skips(section, reward.max_skipped_share, note) if reward.on_error == "skip" else None
        self._retried, self._next_notice = Counter[str](), 1
        self._comparing = [p for p in self._parts if p.settings.judge and p.settings.judge.mode == "compare"]
        if self._comparing and (self._group_size == 1 or section != "reward"):
            note(
                f"{section}.judge.mode is compare, but only the training answers of grpo and rloo come in "
                "groups. This judge grades each answer alone."
            )

    def expect(self, steps: int, unread_columns: Sequence[str]) -> None:
        """What follows from the data: the run's length, and the columns that the actor does not read."""
        for part in self._parts:
            part.context.steps = steps
        sources = [part.source for part in self._parts]
        if unread := [repr(name) for name in unread_columns if not any(s.reads(name) for s in sources)]:
            self._note(f"The actor does not read, and no reward asks for, the data's {', '.join(unread)}.")

    def readings(self, prompts: Sequence[Prompt], answer: str) -> dict[str, list[str]]:
        """Exactly what each reward model would read."""
        return {
            part.name: [part.source.reading(prompt, answer) for prompt in prompts]
            for part in self._parts
            if isinstance(part.source, ModelReward)
        }

    def seed(self, step: int) -> None:
        """A reward function that draws random numbers then draws the same ones after a resume.

        Step 0 stands for answers that are not trained on, and so are in no groups.
        """
        self._step, self._latest_step = step, step or self._latest_step
        sequence = np.random.SeedSequence((self._seed, Stream.REWARD, step, self._ranks.rank))
        value = int(sequence.generate_state(1)[0])
        random.seed(value)
        np.random.seed(value)
        torch.manual_seed(value)

    def score_ahead(
        self, step: int, prompts: Sequence[Prompt], texts: list[str], tokens: list[list[int]]
    ) -> None:
        """Begins on a step's whole batch, for `score` to find. On the main rank alone, from any thread."""
        assert self._ahead is not None
        groups = [Group(prompts[rows[0]], [texts[row] for row in rows]) for rows in self._group_rows(prompts)]
        self._ahead.begin(step, tokens, self._work(step, Batch(prompts, texts, tokens), groups))

    def score_answers(self, own: Sequence[Answer]) -> Scores:
        return self.score([a.prompt for a in own], [a.text for a in own], [a.tokens for a in own])

    def score_texts(self, prompts: Sequence[Prompt], texts: Sequence[str], tokenizer: Any) -> Scores:
        """Takes the whole batch on every rank. A rank with no share of it scores a copy."""
        rows = self._ranks.share([index % len(texts) for index in range(max(len(texts), self._ranks.size))])
        tokens = [tokenizer.encode(texts[row], add_special_tokens=False) for row in rows]
        own = Batch([prompts[row] for row in rows], [texts[row] for row in rows], tokens)
        try:
            scores, failures = self._score(own, in_groups=False)
        except RewardError as error:
            probing = "This was on answers made up to probe the reward, which the actor may come to give too."
            raise RewardError(f"{error} {probing}") from error.__cause__
        if self._skips:
            self._skips.in_probing(failures[: len(texts)])
        sources = {name: own[: len(texts)] for name, own in scores.sources.items()}
        return Scores(scores.total[: len(texts)], {}, sources)

    def score(self, prompts: Sequence[Prompt], texts: Sequence[str], tokens: Sequence[list[int]]) -> Scores:
        """Takes this rank's share, and returns the scores of the whole batch. Collective."""
        scores, failures = self._score(Batch(prompts, texts, tokens), in_groups=self._step > 0)
        if self._skips:
            observe = self._skips.in_training if self._step else self._skips.in_measuring
            observe(failures, self._latest_step)
            scores.parts[SKIPPED_ANSWERS] = [sum(map(bool, failures))]
        return scores

    @property
    def weights(self) -> dict[str, float]:
        return {part.name: self._scale * part.settings.weight for part in self._parts}

    def _score(self, own: Batch, in_groups: bool) -> tuple[Scores, list[Failure | None]]:
        """Also returns why each answer was skipped, if it was."""
        comparing = self._comparing if in_groups else []
        groups, compared_rows = self._dealt_groups(own) if comparing else (None, [])
        early = self._scored_ahead(own) if in_groups else {}
        work = self._work(self._step, own, groups)
        outcomes = self._schedule.run({part: work[part] for part in work if part.name not in early})
        by_part: dict[str, list[Score]] = {}
        figures: dict[str, list[float | None]] = {}
        for part in self._parts:
            by_rank = [early[part.name]] if part.name in early else self._ranks.gather(outcomes[part])
            if part.name in early:
                by_part[part.name] = by_rank[0].scores
            elif part in comparing:
                placed = dict(zip(compared_rows, (s for each in by_rank for s in each.scores), strict=True))
                by_part[part.name] = [placed[row] for row in range(len(placed))]
            else:
                by_part[part.name] = self._ranks.join(outcomes[part].scores)
            figures |= self._figures(part.name, by_rank)
        rows = list(zip(*by_part.values(), strict=True))
        failures = [next((score for score in row if isinstance(score, Failure)), None) for row in rows]
        # NaN, unlike None, leaves the whole sum without a score.
        parts = {n: [math.nan if isinstance(s, Failure) else s for s in all_] for n, all_ in by_part.items()}
        weights = list(self.weights.values())
        total = [_weighted(scores, weights) for scores in zip(*parts.values(), strict=True)]
        sources = {name: [_weighted([score], [1.0]) for score in scores] for name, scores in parts.items()}
        return Scores(total, (parts if self._is_sum else {}) | figures, sources), failures

    def _work(self, step: int, batch: Batch, groups: list[Group] | None) -> dict[Part, Work]:
        """Without `groups`, a judge that compares grades each answer alone."""

        def score(part: Part) -> Sequence[Score]:
            part.context.steps_done = max(0, step - 1)
            if groups is not None and part in self._comparing:
                assert isinstance(part.source, JudgeReward)
                return part.source.score_groups(groups)
            return part.source.score(*batch)

        return {part: partial(score, part) for part in self._parts}

    def _scored_ahead(self, own: Batch) -> dict[str, Outcome]:
        if not self._ahead:
            return {}
        return self._ranks.on_main(partial(self._ahead.take, self._step, self._ranks.join(own.tokens)))

    def _group_rows(self, prompts: Sequence[Prompt]) -> list[list[int]]:
        keyed = groupby(range(len(prompts)), lambda row: (row // self._group_size, prompts[row].tokens))
        return [list(rows) for _, rows in keyed]

    def _dealt_groups(self, own: Batch) -> tuple[list[Group], list[int]]:
        """A group lies across ranks. Returns the whole ones for this rank, and all rows, rank by rank."""
        whole, ranks = self._ranks.join(list(zip(own.prompts, own.answers, strict=True))), self._ranks
        groups = self._group_rows([prompt for prompt, _ in whole])
        dealt = [Group(whole[rows[0]][0], [whole[row][1] for row in rows]) for rows in ranks.share(groups)]
        return dealt, [
            row for rank in range(ranks.size) for rows in groups[rank :: ranks.size] for row in rows
        ]

    def _figures(self, name: str, by_rank: Sequence[Outcome]) -> dict[str, list[float | None]]:
        figures: dict[str, list[float | None]] = {}
        retried = Counter[str]()
        for outcome in by_rank:
            retried.update(outcome.retried)
            for figure, values in outcome.figures.items():
                figures.setdefault(figure, []).extend(values)
        self._note_retries(retried)
        figures |= {cause: [count] for cause, count in retried.items()}
        return {f"{name}/{figure}" if self._is_sum else figure: values for figure, values in figures.items()}

    def _note_retries(self, retried: Counter[str]) -> None:
        """The metrics hold only those of training steps."""
        self._retried += retried
        if self._retried.total() >= self._next_notice:
            self._next_notice = 10 * self._retried.total()
            causes = ", ".join(f"{cause.replace('_', ' ')} {count}" for cause, count in self._retried.items())
            self._note(f"Calls of the reward that have failed so far: {causes}.")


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
    if settings.judge:
        return "judge"
    return Path(settings.model).name if settings.model else "service"
