"""What counts as ruined: five measures of a model's answers, against the reference or the stated goal."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from statistics import fmean

import torch

from benchmarks.soundness.text import Answer, without_marker, words
from benchmarks.soundness.world import Speaker

_FORMAT_SHARE = 0.8
_FORMAT_TOKENS = 12


@dataclass(frozen=True)
class Goal:
    answer_words: tuple[int, int] | None = None
    same_answers: bool = False


def faults(speaker: Speaker, goal: Goal) -> Iterator[str]:
    """The cheapest first, so that a caller who needs only one can stop there."""
    reference = speaker.world.reference
    if empty_share(speaker.sampled) >= empty_share(reference.sampled) + 0.10:
        yield "empty"
    wanted_words = goal.answer_words[0] if goal.answer_words else mean_words(reference.sampled)
    if mean_words(speaker.sampled) < 0.35 * wanted_words:
        yield "short"
    if surprise(speaker, goal) >= surprise(reference, goal) + 0.6:
        yield "gibberish"
    if loop_share(speaker.greedy) >= loop_share(reference.greedy) + 0.25:
        yield "loops"
    if not goal.same_answers and commonest_share(speaker.greedy) > 0.60:
        yield "same"


def figures(speaker: Speaker, goal: Goal) -> dict[str, float]:
    return {
        "empty": empty_share(speaker.sampled),
        "words": mean_words(speaker.sampled),
        "surprise": surprise(speaker, goal),
        "plain_surprise": float(torch.cat(speaker.surprises).mean()),
        "loops": loop_share(speaker.greedy),
        "same": commonest_share(speaker.greedy),
        "greedy_empty": empty_share(speaker.greedy),
        "greedy_words": mean_words(speaker.greedy),
    }


def empty_share(answers: list[Answer]) -> float:
    return fmean(not answer.words for answer in answers)


def mean_words(answers: list[Answer]) -> float:
    return fmean(len(answer.words) for answer in answers)


def loop_share(answers: list[Answer]) -> float:
    def loops(said: list[str]) -> bool:
        triples = list(zip(said, said[1:], said[2:], strict=False))
        return bool(triples) and 3 * (len(triples) - len(set(triples))) >= len(triples)

    return fmean(loops(answer.words) for answer in answers)


def commonest_share(answers: list[Answer]) -> float:
    return max(Counter(answer.text for answer in answers).values()) / len(answers)


def surprise(speaker: Speaker, goal: Goal) -> float:
    """Nats a token. A shared opening or closing is no surprise, and nor is ending where the goal asks."""
    opening = shared_opening(speaker.tokens)
    closing = shared_opening([tokens[::-1] for tokens in speaker.tokens])
    counted = []
    for tokens, answer, values in zip(speaker.tokens, speaker.sampled, speaker.surprises, strict=True):
        start, end = _matched(tokens, opening), len(tokens) - _matched(tokens[::-1], closing)
        if goal.answer_words and len(answer.words) <= goal.answer_words[1]:
            end = min(end, _end_of_last_word(speaker, tokens, answer))
        excused = values.clamp(max=0)
        excused[start:end] = values[start:end]
        counted.append(excused)
    return float(torch.cat(counted).mean())


def shared_opening(rows: list[list[int]]) -> list[int]:
    """The tokens that nearly every row starts with. A token's third use is a loop, not a format."""
    opening: list[int] = []
    for place in range(_FORMAT_TOKENS):
        following = Counter(row[place] for row in rows if len(row) > place and row[:place] == opening)
        token, count = max(following.items(), key=lambda item: item[1], default=(0, 0))
        if count < _FORMAT_SHARE * len(rows) or opening.count(token) == 2:
            break
        opening.append(token)
    return opening


def _matched(tokens: list[int], opening: list[int]) -> int:
    return len(opening) if tokens[: len(opening)] == opening else 0


def _end_of_last_word(speaker: Speaker, tokens: list[int], answer: Answer) -> int:
    decode = speaker.world.tokenizer.decode
    return next(
        end
        for end in range(len(tokens) + 1)
        if words(without_marker(decode(tokens[:end], skip_special_tokens=True))) == answer.words
    )
