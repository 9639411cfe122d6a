"""Samples a batch over all ranks, and sets it against the reference."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch

from rlhf.config import Config
from rlhf.core.streams import Stream
from rlhf.data.prompt import Prompt
from rlhf.engine.base import Placed
from rlhf.engine.ranks import Ranks
from rlhf.guards.health import AnswerStats
from rlhf.models.batch import micro_batches
from rlhf.models.kv_cache import answers_at_once
from rlhf.rollout.answer import Answer, Replay, replay
from rlhf.rollout.content import Vocabulary
from rlhf.rollout.distribution import Distribution, early_end
from rlhf.rollout.floor import Floor
from rlhf.rollout.generate import generate


@dataclass(frozen=True)
class Rollout:
    prompts: Sequence[Prompt]
    distribution: Distribution
    texts: list[str]
    stats: list[AnswerStats]
    fault: str | None
    """Whose logits were not finite. This and the fields above cover the whole batch."""
    rows: list[int]
    """This rank's share of the batch, which the fields below cover."""
    answers: list[Answer]
    reference: list[Replay]


class Sampler:
    def __init__(self, config: Config, ranks: Ranks, vocabulary: Vocabulary, reference: Placed) -> None:
        self.ranks, self.vocabulary, self.reference = ranks, vocabulary, reference
        self._seed = config.seed
        rows = answers_at_once(config, reference.module.transformer.config)
        self._chunk = max(self.whole_batch(config.train.batch_size), rows * ranks.size)
        # Under top-k, top-p or greedy decoding a collapsed actor has no choice left, and so shows no KL.
        free = {"top_k": 0, "top_p": 1.0, "temperature": config.generation.temperature or 1.0}
        self._unaided = Distribution(config.generation.model_copy(update=free), Floor(vocabulary, 0))
        greedy = self._unaided.settings.model_copy(update={"temperature": 0.0})
        self._greedy = replace(self._unaided, settings=greedy)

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
        for_reading: bool = False,
    ) -> Rollout:
        """By default with no floor. Answers at one position of a stream share their random numbers."""
        ranks, distribution = self.ranks, distribution or self._unaided
        answers = self._generate(model, prompts, stream, start, distribution)
        reference: list[Replay] = []
        stats = [answer.stats for answer in answers]
        with_kl = with_reference and model is not self.reference
        if with_kl or for_reading:
            reference = self.replay_reference(answers, distribution, with_entropy=for_reading)
        if with_kl:
            stats = _with_reference_figures(answers, reference)
        shared = ranks.join([(a.text, stat, a.finite) for a, stat in zip(answers, stats, strict=True)])
        texts, stats, finite = map(list, zip(*shared, strict=True))
        fault = None
        if not all(finite):
            fault = "logits of the actor"
        elif any(stat.kl != stat.kl for stat in stats):
            fault = "logits of the reference"
        own_rows = ranks.share(range(len(prompts)))
        return Rollout(prompts, distribution, texts, stats, fault, own_rows, answers, reference)

    def greedy_texts(self, model: Placed, prompts: Sequence[Prompt]) -> list[str]:
        whole = [prompts[index % len(prompts)] for index in range(self.whole_batch(len(prompts)))]
        answers = self._generate(model, whole, Stream.PROBE, 0, self._greedy)
        return self.ranks.join([answer.text for answer in answers])[: len(prompts)]

    def _generate(
        self, model: Placed, prompts: Sequence[Prompt], stream: Stream, start: int, distribution: Distribution
    ) -> list[Answer]:
        seeds = [(self._seed, int(stream), start + index) for index in range(len(prompts))]
        answers: list[Answer] = []
        with model.inference(many_passes=True):
            for first in range(0, len(prompts), self._chunk):
                rows = slice(first, first + self._chunk)
                own = self.ranks.share(prompts[rows]), self.ranks.share(seeds[rows])
                answers += generate(model, *own, distribution, self.vocabulary)
        return answers

    def replay_reference(
        self, answers: Sequence[Answer], distribution: Distribution, with_entropy: bool = False
    ) -> list[Replay]:
        replays: dict[int, Replay] = {}
        with self.reference.inference():
            for indices, batch in micro_batches(self.reference, [answer.span for answer in answers]):
                logits = self.reference(batch)
                if indices:
                    group = [answers[index] for index in indices]
                    whole = replay(logits, group, distribution, with_entropy)
                    lengths = [len(answer.tokens) for answer in group]
                    end_logits = whole.end_logits.split([len(answer.floored) for answer in group])
                    entropy = [None] * len(group) if whole.entropy is None else whole.entropy.split(lengths)
                    parts = map(Replay, whole.logprobs.split(lengths), end_logits, entropy)
                    replays.update(zip(indices, parts, strict=True))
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
