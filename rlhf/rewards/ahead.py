"""Scores a batch on the main rank while the batch before it trains, as far as that needs no model."""

from collections.abc import Callable, Sequence
from concurrent.futures import CancelledError, Future
from functools import partial
from typing import NamedTuple

from rlhf.core.errors import RewardError
from rlhf.rewards import threads
from rlhf.rewards.schedule import Outcome, Part, Work
from rlhf.rewards.source import Failure


class _Begun(NamedTuple):
    tokens: Sequence[list[int]]
    outcomes: dict[Part, Future[Outcome]]


class Ahead:
    def __init__(self, parts: Sequence[Part], note: Callable[[str], None]) -> None:
        """A reward model makes collective calls, and `concurrency: 1` asks for the main thread."""
        self._parts = [part for part in parts if not part.settings.model and part.concurrency != 1]
        self._note, self._begun = note, dict[int, _Begun]()

    def begin(self, step: int, tokens: Sequence[list[int]], work: dict[Part, Work]) -> None:
        outcomes: dict[Part, Future[Outcome]] = {}
        together = [part for part in self._parts if part.may_leave_main_thread]
        in_turn = [part for part in self._parts if not part.may_leave_main_thread]
        for parts, at_once in ((together, len(together)), (in_turn, 1)):
            calls = [partial(part.run, work[part], part.concurrency) for part in parts]
            outcomes.update(zip(parts, threads.start(calls, at_once), strict=True))
        self._begun[step] = _Begun(tokens, outcomes)

    def take(self, step: int, tokens: Sequence[list[int]]) -> dict[str, Outcome]:
        """By name, the parts that have scored these very answers. Others may have taken their place."""
        begun = self._begun.pop(step, None)
        if not begun or begun.tokens != tokens:
            return {}
        outcomes = {part.name: self._outcome(part, future) for part, future in begun.outcomes.items()}
        return {name: outcome for name, outcome in outcomes.items() if outcome}

    def _outcome(self, part: Part, future: Future[Outcome]) -> Outcome | None:
        try:
            outcome = part.watched(future.result)
            if part.may_leave_main_thread or not all(isinstance(each, Failure) for each in outcome.scores):
                return outcome
        except CancelledError:
            return None
        except RewardError:
            if part.may_leave_main_thread or not future.done():
                raise
        if part in self._parts:  # it may need the main thread, as a function that sets an alarm does
            self._parts = [other for other in self._parts if other is not part]
            self._note(f"The reward '{part.name}' failed in another thread, so it no longer scores ahead.")
        return None
