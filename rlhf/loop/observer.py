"""How a run tells whoever started it what is happening. It knows nothing of terminals."""

import logging
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from rlhf.core.findings import Event
from rlhf.core.launcher import is_main_rank

Callback = Callable[[dict[str, Any]], object]
"""Gets a step's row of metrics, with its `samples`. It ends the run by returning True."""

_log = logging.getLogger("rlhf")


class Observer:
    """By default everything goes to the `rlhf` logger."""

    has_seen_enough = False
    failure: Exception | None = None
    """A callback's. It is held until the step is saved."""
    late_signal = 0
    """One that came when the last run had no step left to take."""
    _callbacks: Sequence[Callback] = ()

    def __init__(self, callbacks: Sequence[Callback] = ()) -> None:
        if is_main_rank():
            self._callbacks = callbacks

    def note(self, message: str) -> None:
        _log.info(message)

    def started(self, folder: Path, step: int, total_steps: int) -> None:
        _log.info("Training steps %d to %d in %s", step + 1, total_steps, folder)

    def stepped(self, row: dict[str, Any], samples: list[dict[str, Any]]) -> None:
        _log.debug("%s", row)

    def decided(self, event: Event) -> None:
        _log.warning("step %d, %s (%s): %s", event.step, event.kind, event.action, event.message)

    def ending(self) -> None:
        self.note("Checking the final model, and exporting it")

    def call_back(self, row: dict[str, Any], samples: list[dict[str, Any]]) -> None:
        try:
            replies = [callback(row | {"samples": samples}) for callback in self._callbacks]
            self.has_seen_enough = any(map(_is_true, replies))
        except Exception as error:
            self.has_seen_enough, self.failure = True, error


def _is_true(reply: Any) -> bool:
    """numpy's and torch's too, but not the 1 that a `write` or a counter happens to return."""
    return (reply.tolist() if hasattr(reply, "tolist") else reply) is True
