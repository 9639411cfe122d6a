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
from rlhf.rollout.tape import Seed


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
        self._at_once = max(self.whole_batch(config.train.batch_size) // ranks.size, rows)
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
        answers = self._generate(model, prompts, self._seeds(prompts, stream, start), distribution)
        with_kl = with_reference and model is not self.reference
        reference = self.replay_reference(answers, distribution) if with_kl else []
        return self.gathered(prompts, answers, reference, with_kl, distribution)

    def sampled_and_greedy(
        self, model: Placed, prompts: Sequence[Prompt], stream: Stream, start: int
    ) -> tuple[list[Answer], list[str]]:
        """In one batch, with no floor: this rank's sampled answers, and every prompt's greedy text."""
        distinct = list({tuple(prompt.tokens): prompt for prompt in prompts}.values())
        padded = self._padded(distinct)
        seeds = [*self._seeds(prompts, stream, start), *[None] * len(padded)]
        answers = self._generate(model, [*prompts, *padded], seeds, self.unaided)
        own = len(prompts) // self.ranks.size
        texts = self.ranks.join([answer.text for answer in answers[own:]])
        greedy = {tuple(prompt.tokens): text for prompt, text in zip(padded, texts, strict=True)}
        return answers[:own], [greedy[tuple(prompt.tokens)] for prompt in prompts]

    def greedy_texts(self, model: Placed, prompts: Sequence[Prompt]) -> list[str]:
        padded = self._padded(prompts)
        answers = self._generate(model, padded, [None] * len(padded), self.unaided)
        return self.ranks.join([answer.text for answer in answers])[: len(prompts)]

    def gathered(
        self,
        prompts: Sequence[Prompt],
        answers: list[Answer],
        reference: list[Replay],
        with_kl: bool,
        distribution: Distribution,
    ) -> Rollout:
        """From each rank's answers, and the reference's view of them."""
        stats = _with_reference_figures(answers, reference) if with_kl else [a.stats for a in answers]
        shared = self.ranks.join([(a.text, stat, a.finite) for a, stat in zip(answers, stats, strict=True)])
        texts, stats, finite = map(list, zip(*shared, strict=True))
        fault = None
        if not all(finite):
            fault = "logits of the actor"
        elif any(stat.kl != stat.kl for stat in stats):
            fault = "logits of the reference"
        own_rows = self.ranks.share(range(len(prompts)))
        return Rollout(prompts, distribution, texts, stats, fault, own_rows, answers, reference)

    def _padded(self, prompts: Sequence[Prompt]) -> list[Prompt]:
        return [prompts[index % len(prompts)] for index in range(self.whole_batch(len(prompts)))]

    def _seeds(self, prompts: Sequence[Prompt], stream: Stream, start: int) -> list[Seed]:
        return [(self._seed, int(stream), start + index) for index in range(len(prompts))]

    def _generate(
        self, model: Placed, prompts: Sequence[Prompt], seeds: Sequence[Seed], distribution: Distribution
    ) -> list[Answer]:
        """This rank's share. Equal prompts share a batch, and so do those of like length."""
        prompts, seeds = self.ranks.share(prompts), self.ranks.share(seeds)
        order = sorted(range(len(prompts)), key=lambda row: (len(prompts[row].tokens), prompts[row].tokens))
        in_order = [prompts[row] for row in order], [seeds[row] for row in order]
        with model.inference(many_passes=True):
            drawn = generate(model, *in_order, distribution, self.vocabulary, self._at_once)
        answers = dict(zip(order, drawn, strict=True))
        return [answers[row] for row in range(len(prompts))]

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
