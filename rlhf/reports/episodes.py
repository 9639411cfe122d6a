"""Folds an alarm that repeats step after step into one finding."""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import TypeVar

from rlhf.core.findings import Event, Finding, Kind

Seen = TypeVar("Seen", Finding, Event)


@dataclass(frozen=True)
class Episode:
    finding: Finding
    fatal: bool
    """It leaves the run degenerate."""


Alarm = tuple[int, Finding]
"""A position in the log, and what was found there."""


def group(alarms: Iterable[tuple[int, Seen]], gap: int) -> list[list[tuple[int, Seen]]]:
    """Runs of alarms of one kind, each no more than `gap` positions after the last."""
    groups: list[list[tuple[int, Seen]]] = []
    latest: dict[Kind, list[tuple[int, Seen]]] = {}
    for position, finding in alarms:
        if finding.kind not in latest or position - latest[finding.kind][-1][0] > gap:
            latest[finding.kind] = []
            groups.append(latest[finding.kind])
        latest[finding.kind].append((position, finding))
    return groups


def window_ends(count: int, size: int) -> list[int]:
    """Where a sliding window is judged: at about 1,000 places at most, and always at the end."""
    return [*range(size, count, count // 1000 + 1), count] if count else []


def window_episodes(alarms: Iterable[Alarm], count: int, size: int) -> list[Episode]:
    """Episodes from a window of `size` slid over `count` positions. One that lasts to the end is fatal."""
    episodes = []
    for run in group(alarms, gap=3 * size + count // 1000):
        first, (position, last) = run[0][1], run[-1]
        lasting = count - position < size
        # The edges of an episode are barely past the limit, and would understate it.
        telling = last if lasting else run[len(run) // 2][1]
        ending = "" if lasting else f" This had passed after step {last.step}."
        episodes.append(Episode(replace(first, message=telling.message + ending), lasting))
    return episodes
