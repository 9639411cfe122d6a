"""What can be told from answers alone, once the reference has read them. It needs no torch."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property

from rlhf.core.words import words
from rlhf.guards.health import AnswerStats

_STUTTER = re.compile(r"([^\s\d]\D{0,9}?)\1{3,}")
_RULE = re.compile(r"[-=_#*| ]+")
_APOSTROPHE = re.compile("['’]")
_LONGEST_PIECE = 16
_FORMAT_SHARE = 1 / 3

Piece = tuple[str, tuple[int, ...]]


def _triples(said: list[str]) -> list[tuple[str, str, str]]:
    parts = [part for word in said for part in _APOSTROPHE.split(word)]  # "I'm" says two words
    return list(zip(parts, parts[1:], parts[2:], strict=False))


@dataclass(frozen=True)
class Reading:
    prompt: str
    text: str
    words: list[str]

    @cached_property
    def echoes(self) -> bool:
        """Six words or more, most of which stand in the prompt in the same order."""
        triples = _triples(self.words)
        asked = set(_triples(words(self.prompt))) if len(triples) >= 4 else set()
        return sum(triple in asked for triple in triples) > 2 / 3 * len(triples)

    @cached_property
    def loops(self) -> bool:
        """A third of the word triples are repeats, or a few characters go round and round."""
        triples = _triples(self.words)
        if len(triples) >= 3 and len(set(triples)) <= 2 / 3 * len(triples):
            return True
        return any(
            len(run[0]) >= 8 and (not _RULE.fullmatch(run[0]) or 2 * len(run[0]) > len(self.text))
            for run in _STUTTER.finditer(self.text)
        )

    @cached_property
    def refrains(self) -> list[str]:
        """Phrases of three words that it says again, and that make up a quarter of it."""
        counts = Counter(" ".join(self.words[start : start + 3]) for start in range(len(self.words) - 2))
        return [phrase for phrase, count in counts.items() if count > 1 and 3 * count >= len(self.words) / 4]


@dataclass(frozen=True)
class SampledReading(Reading):
    tokens: list[int]
    surprises: list[float]
    """For each token: the reference's negative log-probability, less its own entropy there."""
    relevance: float
    """How much likelier the reference finds the answer after its own prompt than after another, in nats."""
    stats: AnswerStats


@dataclass(frozen=True)
class Survey:
    """One model's answers. A prompt that comes up twice has one greedy answer."""

    sampled: list[SampledReading] = field(default_factory=list)
    greedy: dict[str, Reading] = field(default_factory=dict)

    def __add__(self, other: "Survey") -> "Survey":
        return Survey(self.sampled + other.sampled, self.greedy | other.greedy)

    def commonest_greedy(self) -> list[Reading]:
        counts = Counter(tuple(answer.words) for answer in self.greedy.values() if answer.words)
        commonest = max(counts, key=counts.__getitem__, default=None)
        return [answer for answer in self.greedy.values() if tuple(answer.words) == commonest]


def commonest_refrain(answers: Iterable[Reading]) -> str | None:
    counts = Counter(phrase for answer in answers for phrase in answer.refrains)
    return max(counts, key=counts.__getitem__, default=None)


def surprises_beyond_format(actor: Survey, reference: Survey, length_is_chosen: bool) -> list[list[float]]:
    """A learned format surprises the reference, and is no gibberish: it is the same in answer after answer.

    Where the user has chosen the length, neither is the place where answers end, nor one recurring word.
    """
    old = _recurring(reference.sampled, length_is_chosen)
    if length_is_chosen:
        old = {piece for piece in old if piece[0] != "closing"}
    learned = _recurring(actor.sampled, length_is_chosen) - old
    beyond, askers = [], defaultdict(set)
    for answer in reference.sampled:
        askers[tuple(answer.tokens)].add(answer.prompt)
    for answer in actor.sampled:
        places = {
            i for piece, span in _pieces(answer.tokens, length_is_chosen) if piece in learned for i in span
        }
        if answer.words and askers[tuple(answer.tokens)] - {answer.prompt}:
            places = set(range(len(answer.tokens)))  # a label, say, that the reference gives to other prompts
        beyond.append([min(value, 0.0) if i in places else value for i, value in enumerate(answer.surprises)])
    return beyond


def _recurring(answers: Sequence[SampledReading], single_tokens: bool) -> set[Piece]:
    counts = Counter(piece for answer in answers for piece, _ in _pieces(answer.tokens, single_tokens))
    return {piece for piece, count in counts.items() if count >= max(3, _FORMAT_SHARE * len(answers))}


def _pieces(tokens: list[int], single_tokens: bool) -> Iterator[tuple[Piece, range]]:
    """The ways in which an answer opens and closes, and the phrases that it holds just once."""
    end = len(tokens)
    for size in range(1, min(end, _LONGEST_PIECE) + 1):
        yield ("opening", tuple(tokens[:size])), range(size)
        yield ("closing", tuple(tokens[-size:])), range(end - size, end)
    for size in (3, 1) if single_tokens else (3,):
        phrases = [tuple(tokens[start : start + size]) for start in range(end - size + 1)]
        counts = Counter(phrases)
        yield from ((("phrase", p), range(i, i + size)) for i, p in enumerate(phrases) if counts[p] == 1)
