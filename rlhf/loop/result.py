"""How a run ended."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from rlhf.core.findings import Event

Status = Literal["completed", "stopped", "degenerate", "interrupted"]


@dataclass(frozen=True)
class Result:
    output_dir: Path
    status: Status
    """`stopped` is by a guard; `degenerate` is a run with the guards off that ended unhealthy."""
    steps: int
    exported_step: int | None
    """The step whose weights are in `actor/`; None if nothing was exported."""
    message: str
    events: list[Event]
    """The guards' decisions since this call began."""
    evaluation: dict[str, Any] | None
    """The exported actor against the reference, as `rlhf eval --json` gives it."""
    exit_code: int
