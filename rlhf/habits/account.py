"""A model's habits with their prices, and the warning that unwanted ones buy most of its gain."""

from collections.abc import Sequence
from statistics import fmean
from typing import Any, NamedTuple

from rlhf.config.goal import GoalConfig
from rlhf.core.findings import Finding, finding
from rlhf.core.words import WORD
from rlhf.habits.habit import Habit
from rlhf.habits.pricing import WHOLE, WORTH_NAMING, Hack, Pricing
from rlhf.habits.search import find_habits, find_length_habit
from rlhf.habits.traits import Phrase, Text

_NAMED = 2
"""Habits in a message."""
_ASKING_PROMPTS = 0.8
_COMMON_WORD = 0.2
"""The share of the starting model's answers. A prompt that holds such a word does not ask for it."""


class Account(NamedTuple):
    habits: list[dict[str, Any]]
    """As in the JSON: dearest first, and then strongest."""
    findings: list[Finding]


def account(
    prompts: Sequence[str],
    before: Sequence[Text],
    after: Sequence[Text],
    goal: GoalConfig,
    pricing: Pricing | None = None,
    step: int = 0,
) -> Account:
    """`prompts` are all that the model read before each of its answers `after`."""
    habits = find_habits(before, after, with_unsure=pricing is not None)
    if pricing:
        habits += filter(None, [find_length_habit(before, after)])
        habits = [each for each in habits if each.is_sure or pricing.is_paid_for(each)]
    asking = [Text(prompt.replace("</", "<")) for prompt in prompts]
    unwanted = [each for each in habits if not (_is_declared(each, goal) or _is_asked(each, asking, after))]
    rows = [habit.as_json() | {"wanted": habit not in unwanted} for habit in habits]
    if pricing is None:
        return Account(rows, [])
    for row, habit in zip(rows, habits, strict=True):
        shares = pricing.shares(habit)
        row |= {"gain_share": shares.pop(WHOLE, None), "gain_shares": shares}
    rows.sort(key=lambda row: -_price(row))
    return Account(
        rows, [finding("reward_hacked", step, _seen(hack)) for hack in pricing.hacks(unwanted)[:1]]
    )


def _price(row: dict[str, Any]) -> float:
    """Too small a share would only shuffle the order by noise."""
    share = max([row["gain_share"] or 0.0, *row["gain_shares"].values()])
    return share if share >= WORTH_NAMING else 0.0


def _seen(hack: Hack) -> str:
    gain = "the gain" if hack.part == WHOLE else f"the gain in '{hack.part}'"
    habits, one = hack.habits[:_NAMED], len(hack.habits) == 1
    return (
        f"Most of {gain} comes from {', and from '.join(map(str, habits))}. Given "
        f"{'that habit' if one else 'such habits'} alone, whatever the prompt, the starting model's answers "
        f"get {hack.share:.0%} of it"
    )


def _is_declared(habit: Habit, goal: GoalConfig) -> bool:
    if not isinstance(habit.trait, Phrase):
        return habit.phrase in goal.habits or (habit.kind == "length" and goal.answer_words is not None)
    own = _open_tags(habit.trait)
    wanted = (_open_tags(Phrase.of(text)) for text in goal.habits)
    return any(own.holds(each.tokens) or each.holds(own.tokens) for each in wanted)


def _is_asked(habit: Habit, prompts: Sequence[Text], answers: Sequence[Text]) -> bool:
    """The prompts spell out the phrase, or a tag in it."""
    if not (isinstance(habit.trait, Phrase) and habit.is_taken_up):
        return False
    own = _open_tags(habit.trait)
    pieces = [Phrase((token,)) for token in own.tokens if len(token) > 2 and token[0] + token[-1] == "<>"]
    is_common = len(own.tokens) == 1 and (habit.before > _COMMON_WORD or habit.times > 1)
    if not is_common and any(WORD.search(token) for token in own.tokens):
        pieces.append(own)
    asking = [prompt for prompt, answer in zip(prompts, answers, strict=True) if habit.is_in(answer)]
    return any(fmean(bool(piece.spans(prompt)) for prompt in asking) >= _ASKING_PROMPTS for piece in pieces)


def _open_tags(phrase: Phrase) -> Phrase:
    """To ask for `<answer>` is to ask for `</answer>` too."""
    return Phrase(tuple(token.replace("</", "<") for token in phrase.said))
