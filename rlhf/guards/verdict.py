"""Is the actor healthy with no floor? Asks for more answers only while the answer is in doubt."""

from collections.abc import Iterable
from dataclasses import dataclass, field

from rlhf.core.findings import Finding
from rlhf.guards import detectors
from rlhf.guards.health import AnswerStats, Health

_CLEAR = 0.85
"""A state is verified only this far inside every limit, since the probe is itself a sample."""
_RUINED = 2.5


@dataclass(frozen=True)
class Verdict:
    findings: list[Finding]
    doubts: list[Finding] = field(default_factory=list)
    """Symptoms near their limit, or past it on too few answers to be sure."""
    urgent: bool = False
    health: Health | None = None

    @property
    def verified(self) -> bool:
        """Good enough to roll back to."""
        return not self.findings and not self.doubts


def judge(
    rounds: Iterable[tuple[list[AnswerStats], list[AnswerStats]]], step: int, kl_target: float | None
) -> Verdict:
    """`rounds` yields answers of the actor and of the reference to the same prompts."""
    actor: list[AnswerStats] = []
    reference: list[AnswerStats] = []
    for more_actor, more_reference in rounds:
        actor += more_actor
        reference += more_reference
        found = detectors.symptoms(Health.of(actor), Health.of(reference), kl_target)
        surely_ill = any(s.alarming and s.severity - 2 * s.error > 1 for s in found)
        if surely_ill or all(s.severity <= 0 or s.severity + 2 * s.error < 1 for s in found):
            break
    return Verdict(
        findings=detectors.findings(found, step),
        doubts=[detectors.finding(s.kind, step, s.seen) for s in found if s.severity > _CLEAR],
        urgent=any(s.kind == "kl_blowup" and s.severity > _RUINED for s in found),
        health=Health.of(actor),
    )
