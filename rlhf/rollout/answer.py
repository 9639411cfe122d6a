"""One sampled answer, with what is needed to recompute the distribution it came from."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import groupby
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from rlhf.data.prompt import Prompt
from rlhf.engine.base import Placed, Version
from rlhf.guards.reading import AnswerStats
from rlhf.models.batch import Span, micro_batches
from rlhf.models.logits import Outputs, cross_entropy
from rlhf.rollout.distribution import Distribution
from rlhf.rollout.kept import Spooled


class Served(NamedTuple):
    logprobs: Tensor  # [tokens]
    """Under the distribution that the server drew from."""
    version: Version
    """Of the weights that it held."""


@dataclass(frozen=True)
class Answer:
    prompt: Prompt
    tokens: list[int]
    """As sampled, the end token included."""
    text: str
    stats: AnswerStats
    finite: bool
    """False if the logits were not: the tokens then mean nothing."""
    logprobs: Tensor  # [tokens]
    """By the model as it was when the answer was handed over."""
    levels: Tensor  # [tokens]: the floor's level at each
    floored: list[int]
    """The positions at which that level is above 0."""
    kept: Tensor | Spooled | None  # [tokens, vocabulary / 8]
    served: Served | None = None
    """None if that model drew the tokens itself."""

    @property
    def log_weights(self) -> Tensor:
        """How much likelier each token is to the model than it was to what drew it."""
        return self.logprobs - (self.served.logprobs if self.served else self.logprobs)

    @property
    def span(self) -> Span:
        """Each answer token is predicted from the position before it."""
        return Span(self.prompt.tokens + self.tokens[:-1], len(self.prompt.tokens) - 1)


@dataclass(frozen=True)
class Replay:
    """A model's view of sampled answers, their tokens laid end to end."""

    logprobs: Tensor  # [tokens]
    end_logits: Tensor  # [floored tokens]
    entropy: Tensor | None = None


class ReplayReader:
    """Reads the logits of these answers' tokens, laid end to end, as the sampler did."""

    def __init__(
        self, answers: Sequence[Answer], distribution: Distribution, with_entropy: bool = False
    ) -> None:
        self._distribution, self._with_entropy = distribution, with_entropy
        self._levels = torch.cat([answer.levels for answer in answers])
        self._tokens = self._levels.new_tensor([token for answer in answers for token in answer.tokens])
        self._kept = [answer.kept for answer in answers if answer.kept is not None]
        lengths = [len(answer.tokens) for answer in answers]
        self._starts = np.cumsum([0, *lengths[:-1]])
        self._owners = np.repeat(np.arange(len(answers)), lengths)
        self._is_floored = np.zeros(len(self._owners), dtype=bool)
        for start, answer in zip(self._starts, answers, strict=True):
            self._is_floored[start:][answer.floored] = True

    def __call__(self, logits: Tensor, outputs: Outputs) -> Tensor:
        """For each token its log-probability, its end logit and the entropy, or 0 where not wanted."""
        levels = self._levels[outputs]
        every = self._distribution.logprobs(logits, levels, self._kept_at(outputs))
        end_logits = entropy = every.new_zeros(len(every))
        if floored := self._is_floored[outputs].nonzero()[0].tolist():
            rows = levels.new_tensor(floored)
            found = self._distribution.end_logits(logits.index_select(0, rows), levels[rows])
            end_logits = end_logits.index_copy(0, rows, found)
        if self._with_entropy:
            entropy = -(every.exp() * every).sum(-1)
        return torch.stack([every.gather(1, self._tokens[outputs][:, None])[:, 0], end_logits, entropy], 1)

    def replay(self, figures: Tensor) -> Replay:
        logprobs, end_logits, entropy = figures.unbind(1)
        floored = self._levels.new_tensor(self._is_floored.nonzero()[0].tolist())
        return Replay(logprobs, end_logits[floored], entropy if self._with_entropy else None)

    def _kept_at(self, outputs: Outputs) -> Tensor | None:
        if not self._kept:
            return None
        places = range(outputs.start, outputs.stop) if isinstance(outputs, slice) else outputs
        return torch.cat(
            [
                self._kept[owner][[place - int(self._starts[owner]) for place in own]]
                for owner, own in groupby(places, self._owners.__getitem__)
            ]
        )


def replay_passes(
    model: Placed, answers: Sequence[Answer], distribution: Distribution, with_entropy: bool = False
) -> Iterator[tuple[list[int], Replay]]:
    """Each pass with the indices of its answers. Those are empty for one made only to keep step."""
    for indices, batch in micro_batches(model, [answer.span for answer in answers]):
        if indices:
            reader = ReplayReader([answers[index] for index in indices], distribution, with_entropy)
            yield indices, reader.replay(model(replace(batch, read=reader)))
        else:
            nothing = model(replace(batch, read=cross_entropy([], model.device)))[:, 0]
            yield indices, Replay(nothing, nothing[:0])


def replay_each(
    model: Placed, answers: Sequence[Answer], distribution: Distribution, with_entropy: bool = False
) -> list[Replay]:
    """Without gradients. Collective."""
    replays: dict[int, Replay] = {}
    with model.inference():
        for indices, whole in replay_passes(model, answers, distribution, with_entropy):
            if group := [answers[index] for index in indices]:
                lengths = [len(answer.tokens) for answer in group]
                end_logits = whole.end_logits.split([len(answer.floored) for answer in group])
                entropy = [None] * len(group) if whole.entropy is None else whole.entropy.split(lengths)
                parts = map(Replay, whole.logprobs.split(lengths), end_logits, entropy)
                replays.update(zip(indices, parts, strict=True))
    return [replays[index] for index in range(len(answers))]
