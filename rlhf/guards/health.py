"""The numbers that describe one answer, and a group of answers."""

import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import fmean, median

from rlhf.config.goal import GoalConfig
from rlhf.core.findings import Kind


@dataclass(frozen=True)
class AnswerStats:
    content: int
    """Tokens that are not whitespace, punctuation, special or part of an end marker."""
    finished: bool = True
    distinct: float = 1.0
    marker_tokens: int = 0
    fingerprint: int | None = None
    """Equal for equal answers."""
    tokens: int = 1
    entropy: float = 0.0
    """Summed over the tokens, like `kl`."""
    kl: float = 0.0
    early_end: float = 0.0
    """The probability that the answer would have ended where the floor did not let it."""
    reference_early_end: float = 0.0


@dataclass(frozen=True)
class Figure:
    """A mean and its standard error."""

    mean: float
    error: float = 0.0

    @classmethod
    def of(cls, values: Sequence[float]) -> "Figure":
        if not values:
            return cls(0.0, math.inf)
        mean = fmean(values)
        if len(values) == 1 or not math.isfinite(mean):
            return cls(mean, math.inf)
        return cls(mean, math.hypot(*(v - mean for v in values)) / math.sqrt(len(values) * (len(values) - 1)))


@dataclass(frozen=True)
class Health:
    """A group of answers. A figure that a log does not hold keeps its default, which raises no finding."""

    length: Figure
    median_length: float
    empty: Figure
    cutoff: Figure = Figure(0.0)
    distinct: Figure = Figure(1.0)
    marker_tokens: Figure = Figure(0.0)
    commonest: Figure = Figure(0.0)
    """The share of answers that are copies of the most frequent one."""
    tokens: float = 1.0
    entropy: Figure = Figure(0.0)
    kl: Figure = Figure(0.0)
    extra_early_end: Figure = Figure(0.0)
    """How much likelier than the reference the actor was to end below the floor."""

    @classmethod
    def of(cls, answers: Sequence[AnswerStats]) -> "Health":
        counts = Counter(answer.fingerprint for answer in answers if answer.fingerprint is not None)
        copies = max(counts.values(), default=1) - 1
        return cls(
            length=Figure.of([answer.content for answer in answers]),
            median_length=median(answer.content for answer in answers),
            empty=Figure.of([answer.content == 0 for answer in answers]),
            cutoff=Figure.of([not answer.finished for answer in answers]),
            distinct=Figure.of([answer.distinct for answer in answers if answer.content] or [1.0]),
            marker_tokens=Figure.of([answer.marker_tokens for answer in answers]),
            commonest=Figure.of([index < copies for index in range(len(answers))]),
            tokens=fmean(answer.tokens for answer in answers),
            entropy=Figure.of([answer.entropy for answer in answers]),
            kl=Figure.of([answer.kl for answer in answers]),
            extra_early_end=Figure.of([a.early_end - a.reference_early_end for a in answers]),
        )

    def summary(self) -> dict[str, float]:
        return {
            "answer_tokens": self.length.mean,
            "empty_share": self.empty.mean,
            "cutoff_share": self.cutoff.mean,
            "distinct_share": self.distinct.mean,
        }


def shortest_usual(lengths: Sequence[int]) -> int:
    """Among real answers, outliers aside. On a mix of tasks, this is the length of the one-word ones."""
    real = sorted(length for length in lengths if length)
    return real[len(real) // 20] if real else 0


@dataclass(frozen=True)
class Norms:
    """What one real answer looks like, going by the reference's."""

    min_content: float
    min_distinct: float
    max_marker_tokens: float

    @classmethod
    def of(cls, reference: Sequence[AnswerStats], goal: GoalConfig, strict: bool = False) -> "Norms":
        """`strict` is for a run that has already been in trouble."""
        tail = len(reference) // 10
        lengths = [answer.content for answer in reference]
        shortest, longest = goal.answer_words or (math.inf, 0)
        usual_distinct = sorted(answer.distinct for answer in reference)[tail]
        return cls(
            min_content=max(
                1, min(shortest, shortest_usual(lengths), median(lengths) / (1.5 if strict else 4))
            ),
            min_distinct=min(0.4 if longest > 2 * median(lengths) else 0.6, usual_distinct - 0.15),
            max_marker_tokens=2 * sorted(answer.marker_tokens for answer in reference)[-1 - tail] + 4,
        )

    def fault(self, answer: AnswerStats) -> Kind | None:
        """Why the answer is degenerate, if it is."""
        if answer.content < self.min_content or answer.marker_tokens > self.max_marker_tokens:
            return "eos_collapse"
        return "repetition" if answer.distinct < self.min_distinct else None
