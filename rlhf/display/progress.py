"""Work in progress: one live line on a terminal or in a notebook, and a plain line a step anywhere else."""

import html
import sys
import threading
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any, Self

from rich.console import Console
from rich.live import Live
from rich.progress_bar import ProgressBar
from rich.table import Table
from rich.text import Text

from rlhf.core import signals
from rlhf.core.countdown import Countdown, clock
from rlhf.core.findings import Event
from rlhf.loop.observer import Callback, Observer
from rlhf.reports.terminal import printable

SILENT_SECONDS = 20.0
_STYLES = {"warn": "yellow", "skip": "yellow", "tighten": "yellow", "rollback": "red", "stop": "bold red"}
_FIGURES = {
    "reward": "reward {:.3f}",
    "kl": "KL {:.2f}",
    "answer_tokens": "length {:.1f}",
    "loss": "loss {:.3f}",
    "accuracy": "accuracy {:.0%}",
}


class TerminalObserver(Observer):
    """Within its `with` block, it also speaks up whenever the work has long been silent."""

    def __init__(
        self, console: Console, print_answers_every: int = 0, callbacks: Sequence[Callback] = ()
    ) -> None:
        super().__init__(callbacks)
        self.console = console
        self._print_answers_every = print_answers_every
        self._live = Live(console=console, auto_refresh=False)
        self._health, self._doing, self._last_shown = "healthy", "working", time.monotonic()
        self._closed, self._has_poor_start = threading.Event(), False

    def __enter__(self) -> Self:
        self._watcher = threading.Thread(target=self._break_silences, daemon=True)
        self._watcher.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._closed.set()
        self._watcher.join()
        self._live.stop()

    def note(self, message: str, style: str = "dim") -> None:
        self._last_shown = time.monotonic()
        self.console.print(Text(printable(message), style), soft_wrap=True)

    def started(self, folder: Path, step: int, total_steps: int) -> None:
        self.note(f"Resuming {folder} after step {step}" if step else f"Training in {folder}")
        self._countdown, self._doing = Countdown(step, total_steps), f"on step {step + 1}"
        self._health, self._live = "healthy", Live(console=self.console, auto_refresh=False)

    def stepped(self, row: dict[str, Any], samples: list[dict[str, Any]]) -> None:
        step, total = row["step"], self._countdown.total_steps
        if "probe/healthy" in row:
            self._health = "healthy" if row["probe/healthy"] else "UNHEALTHY"
        if self._has_poor_start and self._health == "healthy":
            self._health = "poor start"
        figures = (
            f"{name} none" if row[name] is None else form.format(row[name])
            for name, form in _FIGURES.items()
            if name in row and (name != "kl" or row[name] is not None)
        )
        health = self._health + ", slowed by the guards" * bool(row["tightness"])
        left = f"{clock(self._countdown.seconds_left(step))} left"
        self._show_step(step, total, "  ".join([f"step {step}/{total}", *figures, health, left]))
        self._last_shown, self._doing = time.monotonic(), f"on step {step + 1}"
        if self._print_answers_every and step % self._print_answers_every == 0:
            for sample in samples:
                self.note(f"  {sample['prompt']!r} -> {sample['answer']!r}")

    def decided(self, event: Event) -> None:
        self._has_poor_start |= event.kind == "poor_start"
        self.note(f"step {event.step}  {event.kind} ({event.action}): {event.message}", _STYLES[event.action])

    def ending(self) -> None:
        self._live.stop()
        self._doing = "working"
        super().ending()

    def _show_step(self, step: int, total: int, line: str) -> None:
        if not self.console.is_terminal:
            return self.note(line, "")
        grid = Table.grid(padding=(0, 2))
        grid.add_row(ProgressBar(total, step, width=12), Text(line))
        self._live.start()
        return self._live.update(grid, refresh=True)

    def _break_silences(self) -> None:
        start, has_answered = time.monotonic(), False
        while not self._closed.wait(min(0.5, SILENT_SECONDS)):
            if signals.caught and not has_answered:
                self.note("Asked to stop: saving first. Ctrl-\\ quits at once, without saving.", "yellow")
                has_answered = True
            elif time.monotonic() - self._last_shown > SILENT_SECONDS:
                self.note(f"Still {self._doing}, {clock(time.monotonic() - start)} in.")


class NotebookObserver(TerminalObserver):
    """It needs no widgets, so the bar shows in any front end and in a saved notebook."""

    _bar: Any = None

    def started(self, folder: Path, step: int, total_steps: int) -> None:
        super().started(folder, step, total_steps)
        self._bar = None

    def _show_step(self, step: int, total: int, line: str) -> None:
        bar = f'<progress value="{step}" max="{total}"></progress> <code>{html.escape(line)}</code>'
        forms = {"text/plain": line, "text/html": bar}
        if self._bar:
            self._bar.update(forms, raw=True)
        else:
            self._bar = sys.modules["IPython.display"].display(forms, raw=True, display_id=True)


def in_notebook() -> bool:
    return "IPython" in sys.modules and hasattr(sys.modules["IPython"].get_ipython(), "kernel")
