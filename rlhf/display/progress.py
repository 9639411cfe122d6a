"""A run's progress: one live line on a terminal, and a plain line a step anywhere else."""

import time
from datetime import timedelta
from pathlib import Path
from typing import Any

from rich.console import Console
from rich.live import Live
from rich.progress_bar import ProgressBar
from rich.table import Table
from rich.text import Text

from rlhf.core.findings import Event
from rlhf.loop.observer import Observer
from rlhf.reports.terminal import printable

_STYLES = {"warn": "yellow", "skip": "yellow", "tighten": "yellow", "rollback": "red", "stop": "bold red"}


class TerminalObserver(Observer):
    def __init__(self, console: Console, print_answers_every: int = 0) -> None:
        self._console = console
        self._print_answers_every = print_answers_every
        self._live = Live(console=console, auto_refresh=False)
        self._health = "healthy"

    def note(self, message: str, style: str = "dim") -> None:
        self._console.print(Text(printable(message), style), soft_wrap=True)

    def started(self, folder: Path, step: int, total_steps: int) -> None:
        self.note(f"Resuming {folder} after step {step}" if step else f"Training in {folder}")
        self._first_step, self._total_steps, self._start = step, total_steps, time.monotonic()
        if self._console.is_terminal:
            self._live.start()

    def stepped(self, row: dict[str, Any], samples: list[dict[str, Any]]) -> None:
        step = row["step"]
        if "probe/healthy" in row:
            self._health = "healthy" if row["probe/healthy"] else "UNHEALTHY"
        left = (time.monotonic() - self._start) / (step - self._first_step) * (self._total_steps - step)
        reward = "none" if row["reward"] is None else f"{row['reward']:.3f}"
        kl = "" if row["kl"] is None else f"KL {row['kl']:.2f}  "
        line = (
            f"step {step}/{self._total_steps}  reward {reward}  {kl}"
            f"length {row['answer_tokens']:.1f}  {self._health}{', tightened' * bool(row['tightness'])}  "
            f"{timedelta(seconds=round(left))} left"
        )
        if self._console.is_terminal:
            grid = Table.grid(padding=(0, 2))
            grid.add_row(ProgressBar(self._total_steps, step, width=12), Text(line))
            self._live.update(grid, refresh=True)
        else:
            self.note(line, "")
        if self._print_answers_every and step % self._print_answers_every == 0:
            for sample in samples:
                self.note(f"  {sample['prompt']!r} -> {sample['answer']!r}")

    def decided(self, event: Event) -> None:
        self.note(f"step {event.step}  {event.kind} ({event.action}): {event.message}", _STYLES[event.action])

    def close(self) -> None:
        self._live.stop()
