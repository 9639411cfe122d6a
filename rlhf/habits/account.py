"""A model's habits with their prices, and the warning that unwanted ones buy most of its gain."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from rlhf.config.goal import GoalConfig
from rlhf.core.findings import Finding, finding
from rlhf.habits.pricing import WHOLE, WORTH_NAMING, Hack, Pricing
from rlhf.habits.search import find_habits, find_length_habit
from rlhf.habits.traits import Text
from rlhf.habits.wanted import split_off_wanted

_NAMED = 2
"""Habits in a message."""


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
    """`prompts` are those of the answers `after`, with their system messages."""
    habits = find_habits(before, after, with_unsure=pricing is not None)
    habits += filter(None, [find_length_habit(before, after)] if pricing else [])
    wanted, asked = [], list(map(Text, prompts))
    for habit in list(habits):
        is_wanted, rest = split_off_wanted(habit, goal, asked, before, after)
        wanted += [habit] if is_wanted else []
        habits += [rest] if rest else []
    habits = [each for each in habits if each.is_sure or (pricing and pricing.is_paid_for(each))]
    unwanted = [habit for habit in habits if habit not in wanted]
    rows = [habit.as_json() | {"wanted": habit in wanted} for habit in habits]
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
