"""A signal ends a run after its current step, or sooner if that step is waiting for a user's code."""

import math
import signal
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import TypeVar

from rlhf.core.errors import RewardError

T = TypeVar("T")

GRACE_SECONDS = 3.0
"""After a signal, a reward or a server has this long to reply."""
_FIRST_NOTE_SECONDS, _SECONDS_BETWEEN_NOTES = 10, 15
_WARNINGS_OF_AN_END = ("SIGHUP", "SIGUSR1", "SIGUSR2", "SIGXCPU")
"""From a lost terminal or a scheduler. `nohup` and a program's own handlers keep their say over these."""

caught: dict[int, float] = {}
"""When each signal first came, while a run is catching them. A launcher may send one more than once."""


@contextmanager
def catching_signals() -> Iterator[list[int]]:
    """Yields the signals that it catches."""
    warnings = [getattr(signal, name) for name in _WARNINGS_OF_AN_END if hasattr(signal, name)]
    numbers = [signal.SIGINT, signal.SIGTERM, *(n for n in warnings if signal.getsignal(n) == signal.SIG_DFL)]
    try:
        with _handling(numbers, lambda number: caught.setdefault(number, time.monotonic())) as handled:
            yield handled
    finally:
        caught.clear()


@contextmanager
def _handling(numbers: Iterable[int], handle: Callable[[int], object]) -> Iterator[list[int]]:
    """Yields the signals that are handled: outside the main thread, none can be."""
    allowed = numbers if threading.current_thread() is threading.main_thread() else ()
    before = {number: signal.signal(number, lambda number, _: handle(number)) for number in allowed}
    try:
        yield list(before)
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)


def is_overdue() -> bool:
    """Whether a signal has waited long enough for whatever the run is waiting for."""
    return time.monotonic() - min(caught.copy().values(), default=math.inf) > GRACE_SECONDS


class _GivenUp(BaseException):
    """Not an Exception, which a user's loop of retries would swallow."""


def wait_for(what: str, work: Callable[[], T], note: Callable[[str], None], limit: float | None) -> T:
    """Calls `work`, and raises RewardError if it outlasts `limit` seconds or a signal's grace.

    The call stays in this thread, as users' code may set alarms or hold a connection that is tied to it.
    A second thread watches the clock, and breaks in with a signal that nothing else uses.
    """
    start, done, why, is_waiting = time.monotonic(), threading.Event(), "", True

    def break_in(_: int) -> None:
        if why and is_waiting:
            raise _GivenUp

    def watch(nudges: list[int]) -> None:
        nonlocal why
        next_note = _FIRST_NOTE_SECONDS
        while not done.wait(0.2):
            waited = time.monotonic() - start
            if limit and waited > limit:
                why = f"within reward.time_limit, {limit:g} s. Mend it, or raise the limit."
            elif is_overdue():
                why = "in time, and was given up on."
            elif waited > next_note:
                note(f"Waiting for {what}: {waited:.0f} s so far.")
                next_note += _SECONDS_BETWEEN_NOTES
            for nudge in nudges if why else ():
                signal.pthread_kill(threading.main_thread().ident or 0, nudge)

    with _handling([signal.SIGURG] if hasattr(signal, "SIGURG") else [], break_in) as nudges:
        watcher = threading.Thread(target=watch, args=(nudges,), daemon=True)
        watcher.start()
        try:
            try:
                reply = work()
            finally:
                is_waiting = False
        except _GivenUp:
            pass
        finally:
            done.set()
            watcher.join()
    if why:  # also where the function caught the interruption, and made its scores up
        raise RewardError(f"{what[0].upper()}{what[1:]} did not reply {why}")
    return reply
