"""Finds collapse and lost signal in the course of a log's figures."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import replace

from rlhf.guards import trends
from rlhf.guards.series import KEPT, SHORT, CoarseSeries
from rlhf.reports.episodes import Alarm, Episode, window_episodes
from rlhf.reports.log import Row

PLACES = 2000
FATAL = (
    *trends.COLLAPSE,
    *trends.ANSWER_COLLAPSE,
    *trends.FIXED_LIMITS,
    trends.task_too_hard,
    trends.no_policy_gradient,
    trends.lost_part,
)
"""If they last to the end of the log."""
HARMLESS = (trends.task_solved, trends.groups_alike)
ONLY_IF_LASTING = ("not_learning", "dead_reward")
"""Where these pass, later rows have shown that the gradient did arrive, or that the part was only rare."""


def trend_episodes(
    rows: Sequence[Row],
    settings: trends.Settings,
    fatal: Sequence[trends.Detector] = FATAL,
    parts: Iterable[str] = (),
) -> list[Episode]:
    if not rows:
        return []
    tail = max(0, len(rows) - KEPT)
    judged = [rows[index] for index in (*range(0, tail, tail // PLACES + 1), *range(tail, len(rows)))]
    watch = trends.Trends((*fatal, trends.stalled), settings, CoarseSeries, parts)
    is_pass_rate = all(0 <= row.values.get("reward", 0) <= 1 for row in judged)
    alarms: list[Alarm] = []
    remarks: list[Alarm] = []
    for position, row in enumerate(judged, 1):
        values = row.values
        if is_pass_rate and "reward" in values:
            # In a large batch the slightest sag is certain: only the answers' spread says if it matters.
            values = {"reward_std": math.sqrt(values["reward"] * (1 - values["reward"]))} | values
        alarms += [(position, found) for found in watch.observe(row.step, values)]
        remarks += [(position, found) for found in watch.judge(row.step, HARMLESS)]
    alarms += [(len(judged), found) for found in watch.judge(judged[-1].step, [trends.never_rewarded])]

    harmless = [replace(episode, fatal=False) for episode in window_episodes(remarks, len(judged), SHORT)]
    episodes = window_episodes(alarms, len(judged), SHORT)
    return [each for each in episodes if each.fatal or each.finding.kind not in ONLY_IF_LASTING] + harmless
