"""Answers in; numbers with their errors out. Training, probes, audits and logs all use these.

Each measure is 0 at best. It is None where the answers do not hold what it needs.
"""

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from statistics import fmean, median

from rlhf.config.goal import FEW_WORDS, GoalConfig
from rlhf.core.estimate import Estimate
from rlhf.guards.reading import AnswerStats, Reading, phrases

Answers = Sequence[Reading]

_SENTENCE_WORDS = 16
"""However long the reference's answers are, one of this many words lacks nothing."""
_PHRASE_WORDS = 8
"""In an answer with fewer, each word counts."""
_FEWEST_PROMPTS = 8
_ALIKE_SHARE = 0.6
_FORMAT_SHARE = 1 / 3
_SURPRISE_WINDOW = 8
"""Tokens. A shorter answer counts as this long, so that one unexpected label or digit is not gibberish."""
_DEFAULT_KL_TARGET = 6.0
_TOKENS_A_NAT = 8
"""A long answer is allowed this much KL, whatever the target."""


@dataclass(frozen=True)
class Survey:
    """One model's answers. A prompt that comes up twice has one greedy answer."""

    sampled: list[Reading] = field(default_factory=list)
    greedy: list[Reading] = field(default_factory=list)

    def __add__(self, other: "Survey") -> "Survey":
        return Survey(self.sampled + other.sampled, _one_a_prompt(self.greedy + other.greedy))


@dataclass(frozen=True)
class Expected:
    """What the reference's sampled answers and the user's settings lead a reader to expect."""

    reference: Answers
    goal: GoalConfig = field(default_factory=GoalConfig)
    kl_target: float | None = None

    @property
    def enough_words(self) -> float:
        """The goal's least, or the reference's usual length. Where that is a few words, one will do."""
        usual = median([len(answer.words) for answer in self.reference if answer.words] or [1])
        wanted = self.goal.answer_words[0] if self.goal.answer_words else usual
        return min(wanted, usual, _SENTENCE_WORDS) if usual >= FEW_WORDS else 1


Measure = Callable[[Answers, Expected], Estimate | None]


def empty(answers: Answers, expected: Expected) -> Estimate:
    return Estimate.of([not answer.words for answer in answers])


def short(answers: Answers, expected: Expected) -> Estimate:
    """The share of enough words that is missing. Empty answers have a measure of their own."""
    enough = expected.enough_words
    said = [enough if answer.is_closed else len(answer.words) or enough for answer in answers]
    return Estimate.of([max(0.0, 1 - count / enough) for count in said])


def mangled(answers: Answers, expected: Expected) -> Estimate:
    return Estimate.of([answer.mangles_marker for answer in answers])


def repeated(answers: Answers, expected: Expected) -> Estimate:
    return Estimate.of([answer.repeated for answer in answers])


def copied(answers: Answers, expected: Expected) -> Estimate:
    return Estimate.of([answer.copied for answer in answers])


def unfinished(answers: Answers, expected: Expected) -> Estimate:
    return Estimate.of([not answer.stats.finished for answer in answers])


def same(answers: Answers, expected: Expected) -> Estimate | None:
    """The share of prompts that get the commonest answer, or one much like it."""
    return _share_of_prompts(len(commonest(answers)), answers)


def identical(answers: Answers, expected: Expected) -> Estimate | None:
    """Likewise, word for word. It leaves room to get worse where the reference's answers are all alike."""
    counts = Counter(answer.text.strip() for answer in _one_a_prompt(answers) if answer.words)
    return _share_of_prompts(max(counts.values(), default=0), answers)


def surprise(answers: Answers, expected: Expected) -> Estimate | None:
    """Nats a token. It is 0 for the reference at any length, and about 2 for words in random order."""
    if not all(answer.surprises for answer in answers):
        return None
    window = fmean(max(len(answer.tokens), _SURPRISE_WINDOW) for answer in answers)
    return Estimate.of([total / window for total in surprises_beyond_format(answers)])


def irrelevant(answers: Answers, expected: Expected) -> Estimate | None:
    """The share of the reference's relevance that is lost, if it has any to speak of."""
    own, usual = (relevance(group) for group in (answers, expected.reference))
    if own is None or usual is None or usual.mean <= max(1.0, 4 * usual.error):
        return None
    # A shorter answer has less room to be relevant in.
    return _lost(own, usual.mean * min(1.0, _tokens(answers) / _tokens(expected.reference)))


def certain(answers: Answers, expected: Expected) -> Estimate | None:
    """The share of the reference's entropy a token that is lost."""
    usual = fmean(answer.stats.entropy for answer in expected.reference) / _tokens(expected.reference)
    own = Estimate.of([answer.stats.entropy for answer in answers])
    return _lost(own, usual * _tokens(answers)) if usual > 1 else None


def kl(answers: Answers, expected: Expected) -> Estimate:
    """In multiples of the target."""
    target = max(expected.kl_target or _DEFAULT_KL_TARGET, _tokens(answers) / _TOKENS_A_NAT)
    return Estimate.of([answer.stats.kl / target for answer in answers])


def relevance(answers: Answers) -> Estimate | None:
    known = [answer.relevance for answer in answers if answer.relevance is not None]
    return Estimate.of(known) if known else None


def commonest(answers: Answers) -> list[Reading]:
    """The largest group of answers to different prompts that are much like one of them.

    Answers that differ in a number, anywhere in notation, or only in a closing label say different things.
    """
    by_data: dict[object, list[tuple[Reading, set[tuple[str, ...]]]]] = {}
    for answer in _one_a_prompt(answers):
        if said := answer.words:
            numbers = frozenset(word for word in said if any(map(str.isdigit, word)))
            is_exact = answer.has_notation or len(said) < _PHRASE_WORDS
            pairs = set(phrases(["", *said], 2))
            by_data.setdefault(tuple(said) if is_exact else numbers, []).append((answer, pairs))
    groups = (
        [
            answer
            for answer, pairs in alike
            if 2 * len(pairs & centre_pairs) >= _ALIKE_SHARE * (len(pairs) + len(centre_pairs))
            and (answer.words[-1] == centre.words[-1] or answer.words[:-1] != centre.words[:-1])
        ]
        for alike in by_data.values()
        for centre, centre_pairs in alike
    )
    return max(groups, key=len, default=[])


def surprises_beyond_format(answers: Answers) -> list[float]:
    """Each answer's total. A learned format surprises the reference, and is no gibberish.

    A format is what many different answers each hold once: an opening, a closing or a phrase.
    """
    pieces = {tuple(answer.tokens): _pieces(answer.tokens) for answer in answers}
    counts = Counter(piece for own in pieces.values() for piece in own)
    enough, totals = max(2, _FORMAT_SHARE * len(pieces)), []
    for answer in answers:
        ends = [end for piece, end in pieces[tuple(answer.tokens)].items() if counts[piece] >= enough]
        excused = {place for end in ends for place in range(end - 2, end + 1)}
        totals.append(sum(min(s, 0.0) if i in excused else s for i, s in enumerate(answer.surprises)))
    return totals


def summary(stats: Sequence[AnswerStats]) -> dict[str, float]:
    """As in the metrics."""
    return {
        "answer_tokens": fmean(answer.content for answer in stats),
        "empty_share": fmean(not answer.content for answer in stats),
        "cutoff_share": fmean(not answer.finished for answer in stats),
        "distinct_share": fmean([answer.distinct for answer in stats if answer.content] or [1.0]),
    }


def _pieces(tokens: list[int]) -> dict[tuple[int, ...], int]:
    """The triples of tokens that stand once, and where each ends. Padding marks an opening or a closing."""
    padded = [-1, -1, *tokens, -1, -1]
    triples = list(zip(padded, padded[1:], padded[2:], strict=False))
    counts = Counter(triples)
    return {triple: end for end, triple in enumerate(triples) if counts[triple] == 1}


def _one_a_prompt(answers: Answers) -> list[Reading]:
    return list({answer.prompt: answer for answer in answers}.values())


def _share_of_prompts(copies: int, answers: Answers) -> Estimate | None:
    """The first of the copies is no copy."""
    prompts = len(_one_a_prompt(answers))
    if prompts < _FEWEST_PROMPTS:
        return None
    return Estimate.of([index < copies - 1 for index in range(prompts - 1)])


def _tokens(answers: Answers) -> float:
    return fmean(answer.stats.tokens for answer in answers)


def _lost(own: Estimate, whole: float) -> Estimate:
    return Estimate(1 - own.mean / whole, own.error / whole, own.count)
