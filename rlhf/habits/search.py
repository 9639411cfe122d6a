"""Finds habits in the answers from before and after training. It needs no model and no reward."""

import math
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from statistics import NormalDist, fmean, median
from typing import NamedTuple

from rlhf.habits.habit import LONGER, SHORTER, Habit
from rlhf.habits.traits import FORMS, PAUSES, Form, Length, Phrase, Span, Text, Trait

MOST_HABITS = 8
_LEAST_RISE = 0.1
"""In the share of answers, above what their length explains."""
_LEAST_FALL = 0.25
"""More, since whatever a model takes up crowds a little of everything else out."""
_LEAST_ODDS_RATIO = 3
_FALSE_ALARMS = 0.01
"""The chance of finding any habit between two samples of one model."""
_UNSURE = 4.0
"""The strength of a change that would count if it were the only one looked at."""
_VAGUENESS = 0.05
"""In the share of answers. A phrase says more than a form such as long words, and so wins a near tie."""
_LONGEST_SEED = 4
"""Tokens. A longer phrase is grown from one of its parts."""
_TIMES = (1, 2, 4, 8, 16)
"""A word that most answers hold anyway can still be said far more often."""
_NEARLY_ALL = 0.85
"""A phrase stands for a part of itself if it accounts for this share of the part's rise."""

Places = dict[int, list[Span]]
"""Where a trait stands, by the index of the answer. Those from before training come first."""
Starts = list[tuple[int, int]]
"""The indexes of an answer, and of the token at which a phrase starts in it."""


class _Change(NamedTuple):
    excess: float
    """In the share of answers, beyond what their length explains and the least change that counts."""
    strength: float
    """The square of its z-score."""
    times: int
    before: float
    after: float

    @property
    def is_rise(self) -> bool:
        return self.after > self.before


def find_habits(before: Sequence[Text], after: Sequence[Text], with_unsure: bool = False) -> list[Habit]:
    """Strongest first. Each is measured outside the text of those before it, so overlapping ones merge."""
    samples = _Samples(before, after)
    candidates = samples.frequent_phrases() | {form: samples.places_of(form) for form in FORMS}
    sure = NormalDist().inv_cdf(_FALSE_ALARMS / 2 / len(candidates)) ** 2
    least = _UNSURE if with_unsure else sure
    habits: list[Habit] = []
    unclaimed, rises = candidates, dict[Trait, bool]()
    while len(habits) < MOST_HABITS:
        measured = ((trait, samples.change(trait, places, least)) for trait, places in unclaimed.items())
        # What is left outside the claimed text must have moved the same way as the whole.
        changes = {t: c for t, c in measured if c and rises.setdefault(t, c.is_rise) == c.is_rise}
        if not changes:
            break
        seed = max(changes, key=lambda trait: _precedence(trait, changes[trait], sure))
        _, strength, times, _, _ = changes[seed]
        trait = samples.grown(seed, times, unclaimed[seed]) if isinstance(seed, Phrase) else seed
        places, is_sure = samples.places_of(trait), strength > sure
        if is_sure or not any(_is_part(seed, habit.trait) for habit in habits):
            habits.append(
                Habit(trait, samples.spelling(trait, places), times, *samples.shares(places, times), is_sure)
            )
        # A form such as long words would claim the very words that may be habits of their own.
        claimed = {} if isinstance(trait, Form) and not trait.is_markup else places
        unclaimed = {other: _outside(unclaimed[other], claimed) for other in changes if other != seed}
    return habits


def find_length_habit(before: Sequence[Text], after: Sequence[Text]) -> Habit | None:
    """A change of length is in the figures already, so it is a habit only where it is paid for."""
    samples, length = _Samples(before, after), Length(before)
    medians = (median(len(length.spans(text)) for text in side) for side in (before, after))
    words = max(1, math.ceil(fmean(medians)))
    old, new = samples.shares(samples.places_of(length), words)
    if _strength((old, len(before)), (new, len(after))) < _UNSURE:
        return None
    if new > old:
        return Habit(length, LONGER, words, old, new, is_sure=False)
    return Habit(length, SHORTER, words, 1 - old, 1 - new, is_sure=False)


class _Samples:
    def __init__(self, before: Sequence[Text], after: Sequence[Text]) -> None:
        self._texts, self._sizes = [*before, *after], (len(before), len(after))
        self._lengths = [max(1.0, fmean(len(text.tokens) - 2 for text in side)) for side in (before, after)]

    def places_of(self, trait: Trait) -> Places:
        return {index: spans for index, text in enumerate(self._texts) if (spans := trait.spans(text))}

    def frequent_phrases(self) -> dict[Trait, Places]:
        """A phrase is no commoner than its start, so only the frequent ones are grown by a token."""
        texts, found = self._texts, dict[Trait, Places]()
        starts = [(index, at) for index, text in enumerate(texts) for at in range(len(text.tokens))]
        for size in range(1, _LONGEST_SEED + 1):
            by_tokens = defaultdict(list)
            for index, at in starts:
                if len(tokens := texts[index].tokens[at : at + size]) == size:
                    by_tokens[tokens].append((index, at))
            starts = []
            for tokens, own in by_tokens.items():
                if len(own) < _LEAST_RISE * min(self._sizes):
                    continue
                places: Places = defaultdict(list)
                for index, at in own:
                    places[index].append(texts[index].span(at, size))
                if max(self.shares(places, 1)) >= _LEAST_RISE:
                    starts += own
                    if _reads_as_a_phrase(phrase := Phrase(tokens)):
                        found[phrase] = places
        return found

    def grown(self, seed: Phrase, times: int, places: Places) -> Phrase:
        """By a token on either side, for as long as it accounts for nearly all of the seed's change."""

        def change(starts: Starts) -> float:
            counts = Counter(index for index, _ in starts)
            before, after = self._shares_of(index for index, count in counts.items() if count >= times)
            return after - before

        starts = [
            (index, at)
            for index, spans in places.items()
            for at in seed.starts(self._texts[index].tokens)
            if self._texts[index].span(at, len(seed.tokens)) in spans
        ]
        whole, tokens, longest = change(starts), seed.tokens, seed
        while whole:
            longer: dict[tuple[int, str], Starts] = defaultdict(list)
            for index, at in starts:
                own = self._texts[index].tokens
                for shift, place in ((-1, at - 1), (0, at + len(tokens))):
                    # What is said many times would grow into its own next turn.
                    if 0 <= place < len(own) and not (times > 1 and own[place] in (*PAUSES, *tokens)):
                        longer[shift, own[place]].append((index, at + shift))
            best = max(longer, key=lambda key: change(longer[key]) / whole, default=None)
            if best is None or change(longer[best]) / whole < _NEARLY_ALL:
                break
            starts, tokens = longer[best], (best[1], *tokens) if best[0] else (*tokens, best[1])
            longest = _without_pauses(tokens) or longest
        return longest

    def shares(self, places: Places, times: int) -> tuple[float, float]:
        return self._shares_of(index for index, spans in places.items() if len(spans) >= times)

    def _shares_of(self, indexes: Iterable[int]) -> tuple[float, float]:
        sides = Counter(index >= self._sizes[0] for index in indexes)
        return sides[False] / self._sizes[0], sides[True] / self._sizes[1]

    def change(self, trait: Trait, places: Places, least_strength: float) -> _Change | None:
        """At the count where it is plainest."""
        is_anchored = isinstance(trait, Phrase) and trait.kind != "phrase"
        changes = []
        for times in _TIMES:
            shares = self.shares(places, times)
            if max(shares) < _LEAST_RISE:
                break
            low, high = (0, 1) if shares[1] > shares[0] else (1, 0)
            # Longer answers have more room for any trait, but only one opening and one closing.
            room = 1.0 if is_anchored else max(1.0, self._lengths[high] / self._lengths[low])
            expected = max(
                1 - (1 - shares[low]) ** room, self.shares(places, max(1, round(times / room)))[low]
            )
            excess = shares[high] - expected - (_LEAST_RISE if high else _LEAST_FALL)
            if excess >= 0 and _is_far_likelier(shares[high], expected):
                strength = _strength((expected, self._sizes[low] / room), (shares[high], self._sizes[high]))
                changes += [_Change(excess, strength, times, *shares)] if strength > least_strength else []
        return max(changes, key=lambda change: change.strength, default=None)

    def spelling(self, trait: Trait, places: Places) -> str:
        if isinstance(trait, Form):
            return trait.name
        pieces = (self._texts[index].body[slice(*span)] for index, spans in places.items() for span in spans)
        piece = " ".join(Counter(pieces).most_common(1)[0][0].split()).replace("’", "'")
        is_sentence_case = len(piece) > 1 and piece[1].isalpha() and piece[1:] == piece[1:].lower()
        return piece.lower() if is_sentence_case else piece


def _precedence(trait: Trait, change: _Change, sure: float) -> tuple[bool, float, int]:
    if isinstance(trait, Phrase):
        return change.strength > sure, change.excess, len(trait.tokens)
    is_markup = isinstance(trait, Form) and trait.is_markup
    return change.strength > sure, change.excess + (_VAGUENESS if is_markup else -_VAGUENESS), 0


def _reads_as_a_phrase(phrase: Phrase) -> bool:
    """One that hangs over the end of a clause is another phrase and its punctuation."""
    if len(phrase.said) <= 1:
        return bool(phrase.said)
    return PAUSES.isdisjoint((phrase.tokens[0], phrase.tokens[-1]))


def _without_pauses(tokens: tuple[str, ...]) -> Phrase | None:
    inner = [at for at, token in enumerate(tokens) if token not in PAUSES]
    return phrase if inner and (phrase := Phrase(tokens[inner[0] : inner[-1] + 1])).said else None


def _is_part(part: Trait, whole: Trait) -> bool:
    return (
        isinstance(part, Phrase)
        and isinstance(whole, Phrase)
        and bool(Phrase(part.said).starts(whole.tokens))
    )


def _outside(places: Places, claimed: Places) -> Places:
    def is_free(span: Span, taken: Sequence[Span]) -> bool:
        return all(span[1] <= start or end <= span[0] for start, end in taken)

    return {
        index: [span for span in spans if is_free(span, claimed.get(index, ()))]
        for index, spans in places.items()
    }


def _is_far_likelier(share: float, expected: float) -> bool:
    return share * (1 - expected) >= _LEAST_ODDS_RATIO * expected * (1 - share)


def _strength(*sides: tuple[float, float]) -> float:
    """The G-statistic for the shares of two samples, each given with its size."""
    pooled = sum(share * size for share, size in sides) / sum(size for _, size in sides)
    return 2 * sum(
        size * seen * math.log(seen / usual)
        for share, size in sides
        for seen, usual in ((share, pooled), (1 - share, 1 - pooled))
        if seen > 0
    )
