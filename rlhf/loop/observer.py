"""How a run tells whoever started it what is happening. It knows nothing of terminals."""

import logging
from pathlib import Path
from typing import Any

from rlhf.core.findings import Event

_log = logging.getLogger("rlhf")


class Observer:
    """By default everything goes to the `rlhf` logger."""

    def note(self, message: str) -> None:
        _log.info(message)

    def started(self, folder: Path, step: int, total_steps: int) -> None:
        _log.info("Training steps %d to %d in %s", step + 1, total_steps, folder)

    def stepped(self, row: dict[str, Any], samples: list[dict[str, Any]]) -> None:
        _log.debug("%s", row)

    def decided(self, event: Event) -> None:
        _log.warning("step %d, %s (%s): %s", event.step, event.kind, event.action, event.message)
