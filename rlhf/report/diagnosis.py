"""What is known about a run once its log has been read and judged."""

from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from rlhf.guards.findings import Event, Finding


@dataclass(frozen=True)
class Row:
    step: int
    values: dict[str, float]
    """A figure that was not measured is absent; one logged as NaN is NaN."""


@dataclass(frozen=True)
class Sample:
    step: int
    prompt: str
    answer: str
    reward: float | None = None


@dataclass(frozen=True)
class Diagnosis:
    path: Path
    source: str
    """The kind of log, in words."""
    rows: list[Row]
    findings: list[Finding]
    degenerate: bool
    summary: str
    """The verdict's reason, in a sentence or two."""
    status: str | None = None
    """How one of our runs ended; None while it runs, and for other trainers."""
    step_name: str = "step"
    """What `step` counts: not every log gives its steps."""
    events: list[Event] = field(default_factory=list)
    samples: list[Sample] = field(default_factory=list)
    reference: dict[str, float] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)
    """What could not be read or judged."""

    @property
    def verdict(self) -> str:
        if self.degenerate:
            return "degenerate"
        if not self.rows and not self.samples:
            return "no steps yet"
        return "healthy, with findings" if self.findings else "healthy"

    def as_json(self) -> dict[str, Any]:
        return {
            "path": str(self.path),
            "source": self.source,
            "verdict": self.verdict,
            "degenerate": self.degenerate,
            "summary": self.summary,
            "status": self.status,
            "step_name": self.step_name,
            "last_step": self.rows[-1].step if self.rows else None,
            "findings": [asdict(finding) for finding in self.findings],
            "notes": self.notes,
        }
