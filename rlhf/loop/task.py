"""What the loop needs from whatever it trains."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol

from rlhf.config import Config
from rlhf.core.findings import Finding
from rlhf.core.stateful import Stateful
from rlhf.engine.base import WEIGHT, Engine, Learner
from rlhf.guards.history import StepNumbers
from rlhf.guards.policy import Policy
from rlhf.guards.verdict import Verdict


@dataclass(frozen=True)
class Pace:
    step: int
    position: int
    """Of the step's first example, in the stream of data."""
    learning_rate_factor: float
    policy: Policy
    """How far the guards have tightened."""


@dataclass(frozen=True)
class Step:
    row: dict[str, Any]
    """For the metrics. It holds no timings, so that a resumed run writes the same rows as one left alone."""
    samples: list[dict[str, Any]]
    numbers: StepNumbers


class Task(Protocol):
    """Every method is collective."""

    config: Config
    engine: Engine
    examples: int
    """In one pass over the data."""
    learners: dict[str, Learner]
    states: dict[str, Stateful]
    rewound: list[str]
    """The states that go back with the weights in a rollback."""
    origin: dict[str, Any]
    """What a resume must find unchanged."""

    def start(self) -> list[Finding]:
        """Measure what a resumed run gets from its checkpoint instead. Returns warnings."""
        ...

    def reference_figures(self) -> dict[str, Any]: ...

    def step(self, pace: Pace) -> Step: ...

    def verdict(self, step: int) -> Verdict: ...

    def evaluate(self) -> dict[str, Any] | None: ...

    def export(self, learner: str, folder: Path, field: str = WEIGHT) -> None: ...
