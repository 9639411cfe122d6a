"""Has the parts of a reward score a batch: at the same time where that is safe, with the same result."""

import random
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from dataclasses import dataclass, field
from functools import partial
from threading import Lock
from typing import NamedTuple

import numpy as np
import torch

from rlhf.config.reward import RewardSource
from rlhf.core.signals import wait_for
from rlhf.engine.ranks import Ranks
from rlhf.rewards import threads
from rlhf.rewards.source import Context, Score, Source

Work = Callable[[], Sequence[Score]]


class Outcome(NamedTuple):
    scores: list[Score]
    figures: dict[str, list[float]]
    retried: dict[str, int]


@dataclass(eq=False)
class Part:
    name: str
    settings: RewardSource
    source: Source
    context: Context
    time_limit: float | None
    concurrency: int | None
    turn: Lock
    """Shared by a reward's functions that did not ask for threads, so that no two of them run at once."""
    _busy: Lock = field(default_factory=Lock)

    @property
    def may_leave_main_thread(self) -> bool:
        """A model makes collective calls. A function may set alarms, or not be thread-safe."""
        if self.settings.function:
            return (self.concurrency or 1) > 1
        return not self.settings.model and self.concurrency != 1

    def run(self, work: Work, concurrency: int | None) -> Outcome:
        # The next batch, or one that was given up on, may be running in another thread.
        with self._busy if self.may_leave_main_thread or self.settings.model else self.turn:
            context = self.context
            context.figures, context.retried, context.concurrency = {}, {}, concurrency
            return Outcome(list(work()), context.figures, context.retried)

    def watched(self, wait: Callable[[], Outcome]) -> Outcome:
        """It may hang: the wait for it is announced, and can be given up."""
        return wait_for(f"the reward '{self.name}'", wait, self.context.note, self.time_limit)


class Schedule:
    def __init__(
        self, parts: Sequence[Part], at_once: int | None, ranks: Ranks, note: Callable[[str], None]
    ) -> None:
        self._at_once, self._ranks, self._note = at_once or len(parts), ranks, note
        self._drew_random_numbers = self._has_said_so = False

    def run(self, work: dict[Part, Work]) -> dict[Part, Outcome]:
        """Collective: all such calls are made here, in the main thread and in one order."""
        in_main = [part for part in work if not part.may_leave_main_thread and not part.settings.model]
        remote = [part for part in work if part.may_leave_main_thread and not part.settings.function]
        running = self._start(remote, work)
        try:
            # These end before any function starts in a thread, so the random numbers that they draw are safe.
            outcomes = self._ranks.together(partial(self._in_turn, in_main, work))
            before = _RandomState() if _threaded(work) else None
            if not self._drew_random_numbers:
                running |= self._start(_threaded(work), work)
            for part in work:
                if part.settings.model:
                    outcomes[part] = self._ranks.together(partial(part.run, work[part], 1))
            return outcomes | self._ranks.together(partial(self._finish, running, work, before))
        finally:
            threads.cancel(list(running.values()))

    def _start(self, parts: Sequence[Part], work: dict[Part, Work]) -> dict[Part, Future[Outcome]]:
        calls = [partial(part.run, work[part], part.concurrency) for part in parts]
        return dict(zip(parts, threads.start(calls, self._at_once), strict=True))

    def _in_turn(self, parts: Sequence[Part], work: dict[Part, Work]) -> dict[Part, Outcome]:
        outcomes = {}
        for part in parts:
            concurrency = 1 if part.concurrency else None  # unset, async calls are all awaited at once
            outcomes[part] = part.watched(partial(part.run, work[part], concurrency))
        return outcomes

    def _finish(
        self, running: dict[Part, Future[Outcome]], work: dict[Part, Work], before: "_RandomState | None"
    ) -> dict[Part, Outcome]:
        outcomes = {part: part.watched(future.result) for part, future in running.items()}
        if before and (self._drew_random_numbers or before.has_moved):
            # Threads draw in any order. Scored in turn, the batch is the same in every run and resume.
            before.restore()
            outcomes |= self._in_turn(_threaded(work), work)
            self._drew_random_numbers = before.has_moved
            if not self._has_said_so:
                self._has_said_so = True
                self._note(
                    "A reward function draws from a global random generator, so such batches are scored one "
                    "call at a time, to keep the run reproducible. Give it a generator of its own, such as "
                    "random.Random(answer), or set concurrency: 1 on its part of the sum."
                )
        return outcomes


def _threaded(work: dict[Part, Work]) -> list[Part]:
    return [part for part in work if part.may_leave_main_thread and part.settings.function]


class _RandomState:
    """Of the global generators, which are seeded at each step."""

    def __init__(self) -> None:
        self._python, self._numpy, self._torch = (
            random.getstate(),
            np.random.get_state(),
            torch.get_rng_state(),
        )

    @property
    def has_moved(self) -> bool:
        now = _RandomState()
        same_in_numpy = all(map(np.array_equal, self._numpy, now._numpy))
        return not (self._python == now._python and same_in_numpy and self._torch.equal(now._torch))

    def restore(self) -> None:
        random.setstate(self._python)
        np.random.set_state(self._numpy)
        torch.set_rng_state(self._torch)
