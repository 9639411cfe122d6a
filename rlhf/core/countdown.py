"""The time that a run has left, at the pace of its steps so far."""

import time
from datetime import timedelta


class Countdown:
    def __init__(self, step: int, total_steps: int) -> None:
        self.total_steps = total_steps
        self._first_step, self._start = step, time.monotonic()

    def seconds_left(self, step: int) -> float:
        return (time.monotonic() - self._start) / (step - self._first_step) * (self.total_steps - step)


def clock(seconds: float) -> str:
    return str(timedelta(seconds=round(seconds)))
