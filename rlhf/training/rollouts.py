"""Samples a batch over all ranks, and sets it against the reference and the reward."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from enum import IntEnum

import torch

from rlhf.data.prompt import Prompt
from rlhf.engine.base import Placed
from rlhf.guards.health import AnswerStats
from rlhf.models.batch import micro_batches
from rlhf.rewards.total import Scores
from rlhf.rollout.answer import Answer, Replay, replay
from rlhf.rollout.distribution import Distribution, early_end
from rlhf.rollout.floor import Floor
from rlhf.rollout.sampler import sample
from rlhf.training.parts import Parts

_ROWS_PER_RANK = 32
"""A probe is sampled this many answers at a time, unless the training batch shows that more will fit."""


class Stream(IntEnum):
    """Random numbers are a function of the seed, one of these and a position: there is no state to save."""

    TRAINING = 0
    PROBE = 1
    EVALUATION = 2
    MINIBATCHES = 3
    REWARD = 4


@dataclass(frozen=True)
class Rollout:
    prompts: Sequence[Prompt]
    texts: list[str]
    stats: list[AnswerStats]
    fault: str | None
    """Whose logits were not finite. This and the fields above cover the whole batch."""
    answers: list[Answer]
    """This rank's share, like `reference`."""
    reference: list[Replay]


def without_floor(parts: Parts) -> Distribution:
    """And without top-k and top-p, under which a collapsed actor has no choice left and so shows no KL."""
    settings = parts.config.generation.model_copy(update={"top_k": 0, "top_p": 1.0})
    return Distribution(settings, Floor(parts.vocabulary, 0))


def whole_batch(parts: Parts, answers: int) -> int:
    """Rounded up so that every rank gets the same share."""
    return answers + -answers % parts.engine.ranks.size


def roll_out(
    parts: Parts,
    model: Placed,
    prompts: Sequence[Prompt],
    distribution: Distribution,
    stream: Stream,
    start: int,
) -> Rollout:
    """Answers at the same position of a stream share their random numbers, whichever model gives them."""
    ranks = parts.engine.ranks
    seeds = [(parts.config.seed, int(stream), start + index) for index in range(len(prompts))]
    chunk = max(whole_batch(parts, parts.config.train.batch_size), _ROWS_PER_RANK * ranks.size)
    answers: list[Answer] = []
    with model.inference(many_passes=True):
        for first in range(0, len(prompts), chunk):
            rows = slice(first, first + chunk)
            answers += sample(
                model, ranks.share(prompts[rows]), ranks.share(seeds[rows]), distribution, parts.vocabulary
            )
    reference: list[Replay] = []
    stats = [answer.stats for answer in answers]
    if model is not parts.reference:
        reference = _replay_reference(parts.reference, answers, distribution)
        stats = _with_reference_figures(answers, reference)
    shared = ranks.join(
        [(answer.text, stat, answer.finite) for answer, stat in zip(answers, stats, strict=True)]
    )
    fault = None
    if not all(finite for _, _, finite in shared):
        fault = "logits of the actor"
    elif any(stat.kl != stat.kl for _, stat, _ in shared):
        fault = "logits of the reference"
    return Rollout(prompts, [row[0] for row in shared], [row[1] for row in shared], fault, answers, reference)


def score(parts: Parts, rollout: Rollout) -> Scores:
    own = rollout.answers
    return parts.reward.score([a.prompt for a in own], [a.text for a in own], [a.tokens for a in own])


def _replay_reference(
    reference: Placed, answers: Sequence[Answer], distribution: Distribution
) -> list[Replay]:
    replays: dict[int, Replay] = {}
    with reference.inference():
        for indices, batch in micro_batches(reference, [answer.span for answer in answers]):
            logits = reference(batch)
            if indices:
                group = [answers[index] for index in indices]
                whole = replay(logits, group, distribution)
                logprobs = whole.logprobs.split([len(answer.tokens) for answer in group])
                end_logits = whole.end_logits.split([len(answer.floored) for answer in group])
                replays.update(zip(indices, map(Replay, logprobs, end_logits), strict=True))
    return [replays[index] for index in range(len(answers))]


def _with_reference_figures(answers: Sequence[Answer], reference: Sequence[Replay]) -> list[AnswerStats]:
    figures = [
        torch.stack([(answer.logprobs - seen.logprobs).sum(), early_end(seen.end_logits.sigmoid())])
        for answer, seen in zip(answers, reference, strict=True)
    ]
    return [
        replace(answer.stats, kl=kl, reference_early_end=early)
        for answer, (kl, early) in zip(answers, torch.stack(figures).tolist(), strict=True)
    ]
