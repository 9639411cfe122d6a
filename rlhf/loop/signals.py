"""SIGINT and SIGTERM end a run after its current step. A launcher may send each more than once."""

import signal
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager

_SECONDS_TO_INSIST = 3


@contextmanager
def catching_signals() -> Iterator[list[int]]:
    caught: list[int] = []
    first_at = 0.0

    def note(number: int, frame: object) -> None:
        nonlocal first_at
        first_at = first_at or time.monotonic()
        if number == signal.SIGINT and time.monotonic() - first_at > _SECONDS_TO_INSIST:
            raise KeyboardInterrupt  # the step may be hanging
        caught.append(number)

    wanted = (signal.SIGINT, signal.SIGTERM) if threading.current_thread() is threading.main_thread() else ()
    before = {number: signal.signal(number, note) for number in wanted}
    try:
        yield caught
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)
