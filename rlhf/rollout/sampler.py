"""Samples a batch over all ranks, and sets it against the reference."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import islice

import torch

from rlhf.config import Config
from rlhf.core.streams import Stream
from rlhf.data.prompt import Prompt
from rlhf.engine.base import Placed
from rlhf.engine.ranks import Ranks
from rlhf.guards.reading import AnswerStats, Reading
from rlhf.models import files
from rlhf.rollout.answer import Answer, Replay, replay_each
from rlhf.rollout.backend import Backend, Decoding, Order, WhenSampled
from rlhf.rollout.content import Vocabulary
from rlhf.rollout.distribution import Distribution, early_end
from rlhf.rollout.floor import Floor
from rlhf.rollout.tape import Seed


@dataclass(frozen=True)
class Rollout:
    prompts: Sequence[Prompt]
    distribution: Distribution
    readings: list[Reading]
    fault: str | None
    """Whose logits were not finite. This and the fields above cover the whole batch."""
    rows: list[int]
    """This rank's share of the batch, which the fields below cover."""
    answers: list[Answer]
    reference: list[Replay]

    @property
    def texts(self) -> list[str]:
        return [reading.text for reading in self.readings]

    @property
    def stats(self) -> list[AnswerStats]:
        return [reading.stats for reading in self.readings]

    def followed_by(self, more: "Rollout") -> "Rollout":
        return replace(
            self,
            prompts=[*self.prompts, *more.prompts],
            readings=self.readings + more.readings,
            fault=self.fault or more.fault,
            rows=self.rows + [len(self.prompts) + row for row in more.rows],
            answers=self.answers + more.answers,
            reference=self.reference + more.reference,
        )


class Sampler:
    def __init__(self, config: Config, ranks: Ranks, vocabulary: Vocabulary, reference: Placed) -> None:
        self.ranks, self.vocabulary, self.reference = ranks, vocabulary, reference
        self._config = config
        self.backend: Backend = Decoding(config, ranks, vocabulary)
        # Under top-k, top-p or greedy decoding a collapsed actor has no choice left, and so shows no KL.
        free = {"top_k": 0, "top_p": 1.0, "temperature": config.generation.temperature or 1.0}
        self.unaided = Distribution(config.generation.model_copy(update=free), Floor(vocabulary, 0))

    def whole_batch(self, answers: int) -> int:
        """Rounded up so that every rank gets the same share."""
        return answers + -answers % self.ranks.size

    def roll_out(
        self,
        model: Placed,
        prompts: Sequence[Prompt],
        stream: Stream,
        start: int,
        distribution: Distribution | None = None,
        with_reference: bool = True,
    ) -> Rollout:
        """By default with no floor. Answers at one position of a stream share their random numbers."""
        distribution = distribution or self.unaided
        answers = self.backend.answers(model, self._order(prompts, stream, start, distribution))
        with_kl = with_reference and model is not self.reference
        reference = self.replay_reference(answers, distribution) if with_kl else []
        return self.gathered(prompts, answers, reference, with_kl, distribution)

    def look_ahead(
        self,
        prompts: Sequence[Prompt],
        stream: Stream,
        start: int,
        distribution: Distribution,
        then: WhenSampled,
    ) -> None:
        """The actor's rollout of these may begin now, with its present weights."""
        self.backend.begin(self._order(prompts, stream, start, distribution), then)

    def sampled_and_greedy(
        self,
        model: Placed,
        prompts: Sequence[Prompt],
        stream: Stream,
        start: int,
        greedy_prompts: Sequence[Prompt],
        run_on: int,
    ) -> tuple[list[Answer], list[Reading]]:
        """In one batch, with no floor: this rank's sampled answers, and every rank's greedy ones.

        The greedy ones may go `run_on` tokens past the length limit, as far as the context has room.
        """
        distinct = list({prompt.text: prompt for prompt in greedy_prompts}.values())
        padded = [distinct[index % len(distinct)] for index in range(self.whole_batch(len(distinct)))]
        everything = [*prompts, *padded]
        if context := files.context_length(model.module.transformer.config):
            longest = max(len(prompt.tokens) for prompt in everything)
            run_on = max(0, min(run_on, context - longest - self.unaided.settings.max_answer_tokens))
        seeds = [*self._seeds(prompts, stream, start), *[None] * len(padded)]
        answers = self.backend.answers(model, Order(everything, seeds, self.unaided, run_on if padded else 0))
        own = len(prompts) // self.ranks.size
        greedy = self.ranks.join([self._reading(answer) for answer in answers[own:]])
        return answers[:own], greedy[: len(distinct)]

    def gathered(
        self,
        prompts: Sequence[Prompt],
        answers: list[Answer],
        reference: list[Replay],
        with_kl: bool,
        distribution: Distribution,
    ) -> Rollout:
        """From each rank's answers, and the reference's view of them."""
        own = [self._reading(answer) for answer in answers]
        if reference:
            own = _with_reference_figures(own, answers, reference, with_kl)
        shared = self.ranks.join([(reading, a.finite) for reading, a in zip(own, answers, strict=True)])
        readings, finite = map(list, zip(*shared, strict=True))
        fault = None
        if not all(finite):
            fault = "logits of the actor"
        elif any(math.isnan(reading.stats.kl) for reading in readings):
            fault = "logits of the reference"
        own_rows = self.ranks.share(range(len(prompts)))
        return Rollout(prompts, distribution, readings, fault, own_rows, answers, reference)

    def _reading(self, answer: Answer) -> Reading:
        return Reading(answer.prompt.text, answer.text, answer.stats, self.vocabulary.markers, answer.tokens)

    def _seeds(self, prompts: Sequence[Prompt], stream: Stream, start: int) -> list[Seed]:
        return [(self._config.seed, int(stream), start + index) for index in range(len(prompts))]

    def _order(
        self, prompts: Sequence[Prompt], stream: Stream, start: int, distribution: Distribution
    ) -> Order:
        is_for_training = stream in (Stream.TRAINING, Stream.REDRAWS)
        return Order(prompts, self._seeds(prompts, stream, start), distribution, 0, is_for_training)

    def replay_reference(self, answers: Sequence[Answer], distribution: Distribution) -> list[Replay]:
        return replay_each(self.reference, answers, distribution, with_entropy=True)


def _with_reference_figures(
    readings: Sequence[Reading], answers: Sequence[Answer], reference: Sequence[Replay], with_kl: bool
) -> list[Reading]:
    figures = []
    for answer, seen in zip(answers, reference, strict=True):
        assert seen.entropy is not None
        totals = [(answer.logprobs - seen.logprobs).sum(), early_end(seen.end_logits.sigmoid())]
        figures += [torch.stack(totals), -seen.logprobs - seen.entropy]
    # In one transfer from the device.
    numbers, completed = iter(torch.cat(figures).tolist()), []
    for reading in readings:
        kl, early, *surprises = islice(numbers, 2 + len(reading.tokens))
        stats = replace(reading.stats, kl=kl, reference_early_end=early) if with_kl else reading.stats
        completed.append(replace(reading, stats=stats, surprises=surprises))
    return completed
