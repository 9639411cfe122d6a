"""The numbers of one step, and of the latest steps. They cover all ranks, so every rank decides alike."""

from dataclasses import dataclass, field
from typing import Any

from rlhf.core.findings import Finding
from rlhf.guards.reading import Reading

WINDOW_ANSWERS = 32
_WINDOW_STEPS = 20


@dataclass(frozen=True)
class StepNumbers:
    row: dict[str, Any]
    """As in the metrics."""
    answers: list[Reading] = field(default_factory=list)
    """A supervised step has none, and its row has `loss` and `grad_norm`."""
    signals: list[float] = field(default_factory=list)
    """The calibrated scores that were finite."""
    reference: list[Reading] = field(default_factory=list)
    """The reference's answers, under the same floor as the actor's."""
    fault: str | None = None
    """Where a non-finite number first appeared, if one cost an update."""
    overflow: bool = False
    """The fault is fp16 overflow that a lower loss scale may still cure."""
    ranked: list[tuple[float, str]] = field(default_factory=list)
    """Each finite raw score, and the kind of fault for which the guards held that answer back, or ''."""
    mismatch: bool = False
    """Sampling and training log-probabilities differ by more than rounding."""
    stalls: list[Finding] = field(default_factory=list)
    """They go by the whole run, which a history does not hold."""

    @property
    def critic_loss(self) -> float | None:
        return None if self.fault else self.row.get("critic_loss")

    @property
    def return_scale(self) -> float:
        """What a critic's loss is to be compared with: the square of the returns it has to predict."""
        kl_cost = self.row["kl_coefficient"] * max(abs(answer.stats.kl) for answer in self.answers)
        return max(1.0, max(map(abs, self.signals), default=0.0) / 3, kl_cost / 3) ** 2


@dataclass
class History:
    """It starts again after a rollback."""

    answers: list[Reading] = field(default_factory=list)
    signals: list[float] = field(default_factory=list)
    critic_losses: list[float] = field(default_factory=list)
    faults: list[bool] = field(default_factory=list)
    ranked: list[tuple[float, str]] = field(default_factory=list)
    mismatches: list[bool] = field(default_factory=list)
    unscored_steps: int = 0

    def add(self, now: StepNumbers) -> None:
        self.now = now
        window = max(WINDOW_ANSWERS, len(now.answers))
        if not now.fault:  # the answers of a broken model mean nothing
            self.answers = (self.answers + now.answers)[-min(window, 2 * WINDOW_ANSWERS) :]
        self.signals = (self.signals + now.signals)[-2 * window :]
        self.faults = [*self.faults, bool(now.fault) and not now.overflow][-_WINDOW_STEPS:]
        self.ranked = (self.ranked + now.ranked)[-5 * window :]
        self.mismatches = [*self.mismatches, now.mismatch][-_WINDOW_STEPS:]
        self.unscored_steps = 0 if now.signals or now.fault or not now.answers else self.unscored_steps + 1
        if now.critic_loss is not None:
            self.critic_losses = [*self.critic_losses, now.critic_loss / now.return_scale][-_WINDOW_STEPS:]
