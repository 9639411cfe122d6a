"""How a run ended."""

from dataclasses import dataclass, field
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
    events: list[Event] = field(repr=False)
    """The guards' decisions since this call began."""
    evaluation: dict[str, Any] | None = field(repr=False)
    """The exported actor against the reference, as `rlhf eval --json` gives it."""
    exit_code: int
    verdict: str = ""
    """As in result.json, the report and the model card, such as `healthy` or `reward hacked`."""

    def __fspath__(self) -> str:
        """So that a result can be given wherever a run's folder is wanted."""
        return str(self.output_dir)
