"""Findings in, actions out: warn, tighten, roll back, stop. Loosens again after a healthy stretch."""

from dataclasses import dataclass

from rlhf.core.findings import Event, Finding

_MAX_TIGHTNESS = 5
_STEPS_TO_LOOSEN = 25
_EASING = 0.3
"""Doublings a step, at a KL of none or twice the verified one."""
_NEVER_EASED = 0.25
"""So that the penalty stays above the one under which the fault formed."""
_LEAST_KL = 0.1
_STEPS_TO_FORGIVE = 500
"""A rollback this long ago no longer counts, so that rare faults do not end a week's run."""
_NEVER_HEALTHY = "The actor was not healthy at the start either: check actor.model and reference.model."


@dataclass
class Policy:
    max_rollbacks: int
    tightness: int = 0
    learning_rate_scale: float = 1.0
    strikes: int = 0
    """Unhealthy probes in a row."""
    rollbacks: int = 0
    ever_tightened: bool = False
    calm_since: int = 0
    verified_kl: float = 0.0
    """That of the latest verified weights."""
    eased: float = 0.0
    """Doublings of the KL penalty that are given back for now."""

    @property
    def kl_scale(self) -> float:
        return 2.0 ** (self.tightness - self.eased)

    @property
    def degenerate_penalty(self) -> float:
        return 1.0 + self.tightness

    @property
    def may_roll_back(self) -> bool:
        return self.rollbacks < self.max_rollbacks

    def escalate(self, finding: Finding, *, urgent: bool, was_healthy: bool) -> list[Event]:
        """`urgent` marks damage that more training will not undo."""
        self.strikes += 1
        self.calm_since = finding.step
        events = [finding.decided("warn")] if self.strikes == 1 else []
        if self.strikes == 1 and not urgent:
            return events
        if self.strikes == 2 and not urgent:
            return [finding.decided("tighten", self._tighten(0.7))]
        if not was_healthy:
            return [*events, finding.decided("stop", _NEVER_HEALTHY)]
        if not self.may_roll_back:
            return [*events, finding.decided("stop", f"Stopping after {self.rollbacks} rollbacks.")]
        # One non-finite spell may be a hardware fault; a second is the settings'.
        if finding.kind != "non_finite" or self.rollbacks:
            events.append(finding.decided("tighten", self._tighten(0.1 if urgent else 0.7)))
        self.rollbacks += 1
        self.strikes = 0
        return [*events, finding.decided("rollback")]

    def observe(self, kl: float) -> None:
        """The penalty is to hold the actor where it was sound, not to pull it back to the reference."""
        room = 1 - kl / max(self.verified_kl, _LEAST_KL)
        self.eased = max(0.0, min(self.eased + _EASING * max(room, -1.0), self.tightness - _NEVER_EASED))

    def relax(self, step: int) -> None:
        """Call after a healthy probe."""
        self.strikes = 0
        calm = step - self.calm_since
        if calm >= _STEPS_TO_LOOSEN and (self.tightness or self.learning_rate_scale < 1):
            self.tightness, self.eased = max(0, self.tightness - 1), max(0.0, self.eased - 1)
            self.learning_rate_scale = min(1.0, 2 * self.learning_rate_scale)
            self.calm_since = step
        elif calm >= _STEPS_TO_FORGIVE and self.rollbacks:
            self.rollbacks -= 1
            self.calm_since = step

    def _tighten(self, learning_rate_factor: float) -> str:
        self.ever_tightened = True
        self.tightness, self.eased = min(_MAX_TIGHTNESS, self.tightness + 1), 0.0
        self.learning_rate_scale *= learning_rate_factor
        return self._described()

    def _described(self) -> str:
        return (
            f"Now KL penalty ×{self.kl_scale:g}, learning rates ×{self.learning_rate_scale:.2g}, "
            f"degenerate answers marked down ×{self.degenerate_penalty:g}."
        )


class SupervisedPolicy(Policy):
    """There is no KL penalty to raise, and no answer to mark down."""

    def _described(self) -> str:
        return f"Now the learning rate ×{self.learning_rate_scale:.2g}."
