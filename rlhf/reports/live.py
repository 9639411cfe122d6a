"""How far a run that is still going has come."""

import json
import platform
import time
from dataclasses import dataclass
from pathlib import Path

import psutil

from rlhf.core.countdown import clock
from rlhf.reports.outcome import shown
from rlhf.runs.folder import PROGRESS

_LONG_SILENCE_SECONDS = 120


@dataclass(frozen=True)
class Live:
    step: int
    steps: int
    reward: float | None
    seconds_left: float
    seconds_since_step: float

    def __str__(self) -> str:
        reward = f", reward {shown(self.reward, '.3f')}" * (self.reward is not None)
        said = f"step {self.step:,} of {self.steps:,}{reward}, about {clock(self.seconds_left)} left."
        late = f" That step was {clock(self.seconds_since_step)} ago."
        return f"Still running: {said}{late * (self.seconds_since_step > _LONG_SILENCE_SECONDS)}"


def read_live(folder: Path, step: int, reward: float | None) -> Live | None:
    """None if no process is at work on it, as far as this machine can tell."""
    try:
        progress, now = json.loads((folder / PROGRESS).read_bytes()), time.time()
        if progress["host"] == platform.node() and not psutil.pid_exists(progress["pid"]):
            return None
        since = now - (folder / PROGRESS).stat().st_mtime
        return Live(step, int(progress["steps"]), reward, max(0.0, progress["ends_at"] - now), since)
    except (OSError, ValueError, LookupError, TypeError):
        return None
