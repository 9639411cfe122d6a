"""What the loop needs from whatever it trains."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol

from rlhf.config import Config
from rlhf.core.estimate import Estimate
from rlhf.core.findings import Finding
from rlhf.core.stateful import Stateful
from rlhf.engine.base import Engine, Learner
from rlhf.guards.history import StepNumbers
from rlhf.guards.limits import Verdict
from rlhf.habits.account import Account
from rlhf.judge.judge import Look


@dataclass(frozen=True)
class StepPlan:
    step: int
    position: int
    """Of the step's first example, in the stream of data."""
    learning_rate_factor: float
    tightness: int = 0
    """How far the guards have tightened."""
    is_last: bool = False


@dataclass(frozen=True)
class Step:
    row: dict[str, Any]
    """For the metrics. It holds no timings, so that a resumed run writes the same rows as one left alone."""
    samples: list[dict[str, Any]]
    numbers: StepNumbers


@dataclass(frozen=True)
class Evaluation:
    """Of the present weights, on held-out data."""

    report: dict[str, Any]
    """For result.json."""
    row: dict[str, Any]
    """For the metrics, under `eval/`."""
    score: float
    """Higher is better."""
    gain: Estimate | None
    """Over the starting model. None if nothing could be scored."""
    statement: str
    """The gain and its interval, in a sentence."""
    second_gain: Estimate | None = None
    second_error: str | None = None
    habits: Callable[[int], Account] | None = None
    """Finds and prices them, given the step to report. It calls the reward, so it is for the export alone."""

    @property
    def has_learned(self) -> bool:
        return self.gain is not None and self.gain.is_positive


class Task(Protocol):
    """Every method is collective."""

    config: Config
    engine: Engine
    examples: int
    """In one pass over the data."""
    learners: dict[str, Learner]
    """Each is exported under its name. The first is the one that is judged."""
    states: dict[str, Stateful]
    rewound: list[str]
    """The states that go back with the weights in a rollback."""
    origin: dict[str, Any]
    """What a resume must find unchanged."""

    def begin(self, stored: dict[str, Any] | None) -> list[Finding]:
        """Measure what the steps need, given the state of the checkpoint to resume. Returns warnings."""
        ...

    def reference_figures(self) -> dict[str, Any]: ...

    def step(self, plan: StepPlan) -> Step: ...

    def verdict(self, step: int, look: Look = "probe") -> Verdict:
        """On the present weights of the first learner."""
        ...

    def evaluate(self, admission: Verdict | None = None) -> Evaluation | None:
        """`admission` is an admitting verdict on the present weights, whose work need not be done again."""
        ...

    def export(self, learner: str, folder: Path) -> None: ...

    def close(self) -> None:
        """Ends whatever it has started outside this process. Unlike the others, it is not collective."""
        ...
