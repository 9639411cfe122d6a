"""Everything drawn for a batch of answers, kept on the device until the last token."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from rlhf.core.words import distinct_share, spells_marker
from rlhf.data.prompt import Prompt
from rlhf.guards.reading import AnswerStats
from rlhf.rollout.answer import Answer
from rlhf.rollout.content import ContentCounter, Vocabulary
from rlhf.rollout.distribution import GREEDY, Distribution, Draw, early_end
from rlhf.rollout.kept import KeptTape, Spool
from rlhf.rollout.stop_strings import StopWatcher

Seed = tuple[int, ...] | None
"""None asks for the greedy answer."""


def _uniforms(seed: Seed, count: int) -> np.ndarray:
    if seed is None:
        return np.full(count, GREEDY, dtype=np.float32)
    return np.random.default_rng(seed).random(count, dtype=np.float32)


class Tape:
    """Each row of the batch works on one of the answers. It changes in place, as a graph needs."""

    def __init__(
        self,
        seeds: Sequence[Seed],
        rows: int,
        distribution: Distribution,
        vocabulary: Vocabulary,
        run_on: int = 0,
        spool: Spool | None = None,
    ) -> None:
        count, limit, device = len(seeds), distribution.settings.max_answer_tokens, vocabulary.device
        self._distribution, self._vocabulary = distribution, vocabulary
        self._limits = torch.tensor([limit if seed else limit + run_on for seed in seeds], device=device)
        width = limit + run_on + 1  # a row that has ended goes on writing just past its answer
        self._uniforms = torch.from_numpy(np.stack([_uniforms(seed, width) for seed in seeds])).to(device)
        self._counter = ContentCounter.start(vocabulary, rows)
        self._stops = StopWatcher(vocabulary.stops, rows) if vocabulary.stops else None
        self._rows = torch.arange(rows, device=device)
        self._position = torch.zeros_like(self._rows)
        self.waiting = count - rows
        """Answers that have no row yet."""
        self.tokens = torch.zeros_like(self._rows)
        self.running = torch.ones_like(self._rows, dtype=torch.bool)
        self.counts = torch.zeros(6, count, width, dtype=torch.long, device=device)
        self.figures = torch.zeros(3, count, width, device=device)
        self._kept = (
            KeptTape(count, width, vocabulary.size, device, spool) if distribution.truncates else None
        )

    def draw(self, logits: Tensor) -> None:
        limits = self._limits[self._rows]
        levels, uniforms = self._levels(limits), self._uniforms[self._rows, self._position]
        self._record(self._distribution.draw(logits, levels, uniforms), levels, limits)

    def follow(self, tokens: Tensor, logprobs: Tensor) -> None:
        """In place of a draw, for tokens that were drawn elsewhere."""
        limits, unknown = self._limits[self._rows], torch.zeros_like(logprobs)
        self._record(Draw(tokens, logprobs, unknown, unknown, None), self._levels(limits), limits)

    def _levels(self, limits: Tensor) -> Tensor:
        return self._distribution.floor.levels(
            self._counter, self._position, limits - self._position, self._stops
        )

    def _record(self, draw: Draw, levels: Tensor, limits: Tensor) -> None:
        rows, position, counter = self._rows, self._position, self._counter
        content, ends = self._count(draw.tokens)
        counts = torch.stack([self.running, draw.tokens, levels, content, counter.marker_tokens, ends])
        figures = torch.stack([draw.logprobs, draw.entropy, draw.end_probability])
        self.counts[:, rows, position] = counts
        self.figures[:, rows, position] = torch.where(self.running, figures, 0.0)
        if self._kept and draw.kept is not None:
            self._kept.write(rows, position, draw.kept)
        self.tokens.copy_(draw.tokens)
        self._position += self.running
        self.running &= ~(ends | draw.entropy.isnan()) & (self._position < limits)

    def make_room(self) -> None:
        """Between any two draws. It may wait for the device, so it is no part of a graph."""
        if self._kept:
            self._kept.make_room(self.counts[0])

    def _count(self, tokens: Tensor) -> tuple[Tensor, Tensor]:
        """Each answer's content with these tokens, and whether they end it."""
        counter, stops, ends = self._counter, self._stops, self._vocabulary.is_end[tokens]
        if stops:
            stops.push(tokens, counter.content)
        counter.push(tokens)
        content = counter.content
        if stops:
            found = stops.found
            return torch.where(found, stops.without_stop(content), content), ends | found
        return content, ends

    def refill(self, rows: Tensor) -> None:
        """These rows begin the next answers."""
        first = len(self._uniforms) - self.waiting
        self._rows[rows] = torch.arange(first, first + len(rows), device=rows.device)
        self._position[rows], self.running[rows] = 0, True
        self.waiting -= len(rows)
        self._counter.restart(rows)
        if self._stops:
            self._stops.restart(rows)

    def keep(self, rows: Tensor) -> None:
        self._position = self._position[rows]
        self._rows, self.running, self.tokens = self._rows[rows], self.running[rows], self.tokens[rows]
        self._counter.keep(rows)
        if self._stops:
            self._stops.keep(rows)

    def answers(self, prompts: Sequence[Prompt]) -> list[Answer]:
        vocabulary = self._vocabulary
        running, all_tokens, levels, content, marker_tokens, ends = self.counts.tolist()
        logprobs, entropy, end_probability = self.figures
        totals = torch.stack([entropy.sum(1), early_end(end_probability)], 1).nan_to_num(-1.0).tolist()
        answers = []
        for row, prompt in enumerate(prompts):
            length = sum(running[row])
            tokens = all_tokens[row][:length]
            text, closing_tag = vocabulary.answer(prompt.tokens, tokens)
            answer_words = vocabulary.words(text)
            stats = AnswerStats(
                content=content[row][length - 1] if answer_words else 0,
                finished=bool(ends[row][length - 1]),
                distinct=distinct_share(answer_words, tokens),
                marker_tokens=marker_tokens[row][length - 1] * spells_marker(text, vocabulary.markers),
                tokens=length,
                entropy=max(0.0, totals[row][0]),
                early_end=max(0.0, totals[row][1]),
            )
            answers.append(
                Answer(
                    prompt=prompt,
                    tokens=tokens,
                    text=text + closing_tag,
                    stats=stats,
                    finite=totals[row][0] >= 0,
                    logprobs=logprobs[row, :length],
                    levels=self.counts[2, row, :length],
                    floored=[position for position in range(length) if levels[row][position]],
                    kept=self._kept.of(row, length) if self._kept else None,
                )
            )
        return answers
