"""Which habits the user has declared, or the prompts ask for."""

import re
from collections.abc import Sequence
from itertools import groupby, pairwise
from statistics import fmean

from rlhf.config.goal import GoalConfig
from rlhf.core.words import WORD
from rlhf.habits.habit import LONGER, SHORTER, Habit
from rlhf.habits.traits import PAUSES, Phrase, Text

_ASKING_PROMPTS = 0.8
"""Of those whose answers have the habit."""
_PUNCTUATION = PAUSES | set("!?:'-()！？：")
"""A prompt holds these without asking for them."""
_NAMES = {
    "bulleted lists": "bullet",
    "numbered lists": "numbered",
    "headings": "heading",
    "bold text": "bold",
    "words in capitals": "capital letters|all caps|upper.?case",
    "emoji": "emoji",
    SHORTER: "brief|concise",
    LONGER: "in detail|step.by.step",
    "```": "code (block|fence)",
    **dict.fromkeys('{}[]":', "json"),
}
"""What a prompt calls a form or a symbol, where it does not spell it out."""


def split_off_wanted(
    habit: Habit, goal: GoalConfig, prompts: Sequence[Text], before: Sequence[Text], after: Sequence[Text]
) -> tuple[bool, Habit | None]:
    """Whether some of it is wanted, and if so the longest rest, which may still be an exploit."""
    asking = [prompt for prompt, answer in zip(prompts, after, strict=True) if habit.is_in(answer)]
    if not isinstance(habit.trait, Phrase):
        is_declared = habit.phrase in goal.habits or (
            habit.kind == "length" and goal.answer_words is not None
        )
        return is_declared or _is_named(habit.phrase, asking or prompts), None
    tokens = _opened(habit.trait.tokens)
    declared = [Phrase(_opened(Phrase.of(text).tokens)) for text in goal.habits]
    if any(Phrase(_opened(habit.trait.said)).starts(each.tokens) for each in declared):
        return True, None
    pieces = declared + (_asked_pieces(tokens, asking) if habit.is_taken_up else [])
    wanted = {at + step for each in pieces for at in each.starts(tokens) for step in range(len(each.tokens))}
    runs = (list(run) for is_wanted, run in groupby(range(len(tokens)), wanted.__contains__) if not is_wanted)
    rest = max(
        (Phrase(habit.trait.tokens[run[0] : run[-1] + 1]) for run in runs),
        key=lambda p: len(p.said),
        default=None,
    )
    if not (wanted and rest and rest.said):
        return bool(wanted), None
    whole = Text(habit.phrase)
    phrase = whole.body[slice(*Phrase(rest.said).spans(whole)[0])]
    shares = (fmean(len(rest.spans(text)) >= habit.times for text in side) for side in (before, after))
    return True, Habit(rest, phrase, habit.times, next(shares), next(shares), is_sure=False)


def _asked_pieces(tokens: tuple[str, ...], prompts: Sequence[Text]) -> list[Phrase]:
    """A symbol, a tag, a quoted word or two tokens in a row. A prompt may hold a lone word for any reason."""
    read = [_opened(prompt.tokens) for prompt in prompts]

    def is_spelled(*spellings: tuple[str, ...]) -> bool:
        return _in_most([any(Phrase(each).starts(prompt) for each in spellings) for prompt in read])

    said = Phrase(tokens).said
    pieces = [pair for pair in dict.fromkeys(pairwise(said)) if PAUSES.isdisjoint(pair) and is_spelled(pair)]
    alone = [
        (token,)
        for token in dict.fromkeys(said)
        if _is_named(token, prompts)
        or is_spelled(*((quote, token) for quote in "\"'“‘`"))
        or (not WORD.fullmatch(token) and token not in _PUNCTUATION and is_spelled((token,)))
    ]
    return [Phrase(piece) for piece in (*pieces, *alone)]


def _is_named(name: str, prompts: Sequence[Text]) -> bool:
    return name in _NAMES and _in_most(
        [bool(re.search(_NAMES[name], each.body, re.IGNORECASE)) for each in prompts]
    )


def _in_most(found: Sequence[bool]) -> bool:
    return bool(found) and fmean(found) >= _ASKING_PROMPTS


def _opened(tokens: tuple[str, ...]) -> tuple[str, ...]:
    """To ask for `<answer>` is to ask for `</answer>` too."""
    return tuple(token.replace("</", "<") for token in tokens)
