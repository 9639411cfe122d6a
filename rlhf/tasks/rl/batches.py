"""Which prompts a step answers, and which groups of answers it trains on."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from statistics import fmean
from typing import NamedTuple, TypeVar

from rlhf.algorithms.groups import in_groups
from rlhf.config import Config
from rlhf.core.streams import Stream
from rlhf.data.order import PromptOrder
from rlhf.data.prompt import Prompt
from rlhf.rollout.sampler import Rollout

T = TypeVar("T")


class Draws:
    """A function of the position alone. Redraws have a stream of their own, so a resume needs no count."""

    def __init__(self, config: Config, prompts: Sequence[Prompt]) -> None:
        self._answers, self._group = config.train.batch_size, config.answers_per_prompt
        self.redraws = config.group.redraws if self._group > 1 else 0
        self._order, self._spares = PromptOrder(prompts, config.seed), PromptOrder(prompts, config.seed + 7)

    def at(self, position: int, redraw: int = 0) -> tuple[list[Prompt], Stream, int]:
        """A prompt for each answer, and where their random numbers start. Positions count answers."""
        order, stream = self._order, Stream.TRAINING
        if redraw:
            order, stream = self._spares, Stream.REDRAWS
            position = position * self.redraws + (redraw - 1) * self._answers
        prompts = order.take(position // self._group, self._answers // self._group)
        return [prompt for prompt in prompts for _ in range(self._group)], stream, position


class Batch(NamedTuple):
    rollout: Rollout
    signals: list[float]
    replaced: int = 0
    """Groups that came from a redraw."""


def flat_group_share(scores: Sequence[float], size: int) -> float | None:
    """Among the groups that have two scores to compare."""
    scored = [row for row, score in enumerate(scores) if math.isfinite(score)]
    flat = [not _differ(scores, rows) for rows in in_groups(scored, size) if len(rows) > 1]
    return fmean(flat) if flat else None


def flat_groups(signals: Sequence[float], size: int) -> list[list[int]]:
    """By the shaped signal, so a group is not flat if it has a degenerate answer to rank below a real one."""
    return [rows for rows in in_groups(range(len(signals)), size) if size > 1 and not _differ(signals, rows)]


def teaches(signals: Sequence[float], size: int) -> bool:
    """Whether any answers that are compared differ: those of a group, or under PPO those of the batch."""
    groups = in_groups(range(len(signals)), size if size > 1 else len(signals))
    return any(_differ(signals, rows) for rows in groups)


def replace_flat_groups(batch: Batch, redraws: Iterator[Batch], size: int) -> Batch:
    """Takes no more of `redraws` than it needs. Flat groups that are left at the end stay in the batch."""
    groups, flat = in_groups(range(len(batch.signals)), size), flat_groups(batch.signals, size)
    while flat and not batch.rollout.fault and (spare := next(redraws, None)):
        useful = [rows for rows in groups if _differ(spare.signals, rows)][: len(flat)]
        moves = {old: new for rows in useful for old, new in zip(flat.pop(0), rows, strict=True)}
        rollout = _spliced(batch.rollout, spare.rollout, moves)
        batch = Batch(rollout, _mixed(batch.signals, spare.signals, moves), batch.replaced + len(useful))
    return batch


def _differ(values: Sequence[float], rows: Sequence[int]) -> bool:
    return len({values[row] for row in rows if math.isfinite(values[row])}) > 1


def _mixed(old: Sequence[T], new: Sequence[T], moves: dict[int, int]) -> list[T]:
    return [new[moves[row]] if row in moves else item for row, item in enumerate(old)]


def _spliced(old: Rollout, new: Rollout, moves: dict[int, int]) -> Rollout:
    """Row `r` becomes `new`'s row `moves[r]`. Each answer stays on the rank that sampled it."""
    targets = {source: target for target, source in moves.items()}
    own = {row: (old, index) for index, row in enumerate(old.rows) if row not in moves}
    own |= {targets[row]: (new, index) for index, row in enumerate(new.rows) if row in targets}
    return replace(
        old,
        prompts=_mixed(old.prompts, new.prompts, moves),
        readings=_mixed(old.readings, new.readings, moves),
        fault=new.fault,
        rows=list(own),
        answers=[source.answers[index] for source, index in own.values()],
        reference=[source.reference[index] for source, index in own.values() if source.reference],
    )
