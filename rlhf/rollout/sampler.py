"""Samples answers from a model."""

import zlib
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from rlhf.data.prompt import Prompt
from rlhf.engine.base import Placed
from rlhf.guards.health import AnswerStats
from rlhf.guards.text import distinct_share, spells_marker, words
from rlhf.models.decoding import decoder_for
from rlhf.rollout.answer import Answer
from rlhf.rollout.content import ContentCounter, Vocabulary
from rlhf.rollout.distribution import Distribution, Draw, early_end

_TOKENS_BETWEEN_CHECKS = 8
"""Finding out which answers have ended makes the host wait for the device, so it is done only this often."""

Seed = tuple[int, ...]


def sample(
    model: Placed,
    prompts: Sequence[Prompt],
    seeds: Sequence[Seed],
    distribution: Distribution,
    vocabulary: Vocabulary,
) -> list[Answer]:
    """One answer for each prompt, decided by the model and its seed alone. Needs `model.inference()`."""
    limit, device = distribution.settings.max_answer_tokens, vocabulary.device
    randoms = np.stack([np.random.default_rng(seed).random(limit, dtype=np.float32) for seed in seeds])
    uniforms = torch.from_numpy(randoms).to(device)
    tape = _Tape(len(prompts), limit, device)
    counter = ContentCounter.start(vocabulary, len(prompts))
    rows = torch.arange(len(prompts), device=device)
    running = torch.ones_like(rows, dtype=torch.bool)

    decoder = decoder_for(model, [prompt.tokens for prompt in prompts], limit)
    logits = decoder.start()
    for position in range(limit):
        levels = distribution.floor.levels(counter, limit - position)
        draw = distribution.draw(logits, levels, uniforms[rows, position])
        counter.push(draw.tokens)
        tape.write(rows, position, draw, levels, counter, running)
        running = running & ~vocabulary.is_end[draw.tokens] & draw.entropy.isfinite()
        tokens = draw.tokens
        if position + 1 == limit:
            break
        if (position + 1) % _TOKENS_BETWEEN_CHECKS == 0:
            alive = running.nonzero()[:, 0]
            if not model.in_step(len(alive)):
                break
            if len(alive) < len(rows):
                # A rank that is done keeps one row going for as long as the others need its shards.
                alive = alive if len(alive) else rows.new_zeros(1)
                rows, running, tokens = rows[alive], running[alive], tokens[alive]
                counter.keep(alive)
                decoder.keep(alive)
        logits = decoder.step(tokens)
    return tape.answers(prompts, vocabulary)


class _Tape:
    """Everything drawn, kept on the device until the last token."""

    def __init__(self, answers: int, limit: int, device: torch.device) -> None:
        self.counts = torch.zeros(5, answers, limit, dtype=torch.long, device=device)
        self.figures = torch.zeros(3, answers, limit, device=device)
        self.kept: Tensor | None = None

    def write(
        self,
        rows: Tensor,
        position: int,
        draw: Draw,
        levels: Tensor,
        counter: ContentCounter,
        running: Tensor,
    ) -> None:
        counts = torch.stack([running, draw.tokens, levels, counter.content, counter.marker_tokens])
        figures = torch.stack([draw.logprobs, draw.entropy, draw.end_probability])
        self.counts[:, rows, position] = counts
        self.figures[:, rows, position] = torch.where(running, figures, 0.0)
        if draw.kept is not None:
            if self.kept is None:
                self.kept = draw.kept.new_zeros(*self.counts.shape[1:], draw.kept.shape[1])
            self.kept[rows, position] = draw.kept

    def answers(self, prompts: Sequence[Prompt], vocabulary: Vocabulary) -> list[Answer]:
        running, all_tokens, levels, content, marker_tokens = self.counts.tolist()
        logprobs, entropy, end_probability = self.figures
        totals = torch.stack([entropy.sum(1), early_end(end_probability)], 1).nan_to_num(-1.0).tolist()
        answers = []
        for row, prompt in enumerate(prompts):
            length = sum(running[row])
            tokens = all_tokens[row][:length]
            text = vocabulary.text(prompt.tokens, tokens)
            answer_words = words(text, vocabulary.markers)
            stats = AnswerStats(
                content=content[row][length - 1] if answer_words else 0,
                finished=tokens[-1] in vocabulary.end_ids,
                distinct=distinct_share(answer_words, tokens),
                marker_tokens=marker_tokens[row][length - 1] * spells_marker(text, vocabulary.markers),
                fingerprint=zlib.crc32(" ".join(answer_words).encode()),
                tokens=length,
                entropy=max(0.0, totals[row][0]),
                early_end=max(0.0, totals[row][1]),
            )
            answers.append(
                Answer(
                    prompt=prompt,
                    tokens=tokens,
                    text=text,
                    stats=stats,
                    finite=totals[row][0] >= 0,
                    logprobs=logprobs[row, :length],
                    levels=self.counts[2, row, :length],
                    floored=[position for position in range(length) if levels[row][position]],
                    kept=None if self.kept is None else self.kept[row, :length],
                )
            )
        return answers
