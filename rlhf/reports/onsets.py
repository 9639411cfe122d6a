"""When each habit began, by the answers that were logged during training."""

from collections.abc import Sequence
from itertools import accumulate

from rlhf.habits.habit import Habit
from rlhf.habits.traits import Text
from rlhf.reports.log import Log
from rlhf.reports.outcome import Figures, habits_table

_LEAST_Z = 3.0
"""It is the best of many splits, so a lower one may be chance."""


def habits_with_onsets(log: Log) -> Figures | None:
    if not (log.evaluation and (table := habits_table(log.evaluation))):
        return None
    steps, texts = [sample.step for sample in log.samples], [Text.of(sample.answer) for sample in log.samples]
    for row, habit in zip(table.rows, map(Habit.from_json, log.evaluation["habits"]), strict=True):
        step = onset(steps, [habit.is_in(text) == habit.is_taken_up for text in texts])
        row.append("–" if step is None else f"about step {step:,}")
    return Figures([*table.columns, "Began"], table.rows)


def onset(steps: Sequence[int], shows: Sequence[bool]) -> int | None:
    """The step from which the answers show it most plainly more often than before."""
    count, so_far = len(shows), [0, *accumulate(shows)]
    if so_far[-1] in (0, count):
        return None
    variance = so_far[-1] / count * (1 - so_far[-1] / count)

    def z(split: int) -> float:
        rise = (so_far[-1] - so_far[split]) / (count - split) - so_far[split] / split
        return float(rise / (variance * (1 / split + 1 / (count - split))) ** 0.5)

    best = max((split for split in range(1, count) if steps[split] > steps[split - 1]), key=z, default=None)
    return steps[best] if best and z(best) >= _LEAST_Z else None
