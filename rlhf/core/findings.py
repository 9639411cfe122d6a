"""What a detector reports, and what the policy decides."""

from dataclasses import dataclass
from typing import Literal

Kind = str
"""Such as `eos_collapse`. docs/guards.md lists them."""
Action = Literal["warn", "tighten", "skip", "rollback", "stop"]


@dataclass(frozen=True)
class Finding:
    kind: Kind
    step: int
    message: str
    """What was seen, the likely cause and the setting to change."""

    def decided(self, action: Action, outcome: str = "") -> "Event":
        return Event(self.step, self.kind, action, f"{self.message} {outcome}".strip())


@dataclass(frozen=True)
class Event:
    step: int
    kind: Kind
    action: Action
    message: str
