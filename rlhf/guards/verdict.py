"""Symptoms in; out comes whether an actor is healthy, and whether it is good enough to go back to."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from typing import Any

from rlhf.core.findings import Finding, Kind
from rlhf.guards import detectors
from rlhf.guards.detectors import Symptom

_CLEAR = 0.85
"""A state is verified only this far inside every limit, since the probe is itself a sample."""
_RUINED = 2.5


@dataclass(frozen=True)
class Verdict:
    findings: list[Finding]
    doubts: list[Finding] = field(default_factory=list)
    """Symptoms near their limit, or past it on too few answers to be sure. The worst comes first."""
    past_limit: bool = False
    """One of the doubts is."""
    warnings: list[Finding] = field(default_factory=list)
    """Findings of the kinds in `guards.warn_only`, and lesser symptoms beside a finding."""
    urgent: bool = False
    symptoms: Sequence[Symptom] = ()
    reading: dict[str, Any] | None = None
    """The judge's figures for `actor` and `reference`, and the `worst` answers."""
    rollouts: Sequence[Any] = ()
    """The sampled answers, for the reward to score."""

    @classmethod
    def of(
        cls,
        symptoms: Sequence[Symptom],
        step: int,
        warn_only: Collection[Kind] = (),
        reading: dict[str, Any] | None = None,
        rollouts: Sequence[Any] = (),
    ) -> "Verdict":
        enforced = sorted((s for s in symptoms if s.kind not in warn_only), key=lambda s: -s.severity)
        doubtful = [s for s in enforced if s.severity > max(_CLEAR, 1.5 * s.error)]
        findings = detectors.findings(enforced, step)
        urgent = any(s.kind == "kl_blowup" and s.severity > _RUINED for s in enforced)
        # What has plainly begun beside a finding helps to tell its cause.
        begun = [s for s in enforced if findings and s.severity > max(0.5, 3 * s.error)]
        beside = {
            s.kind: detectors.finding(s.kind, step, f"A lesser sign: {s.seen}") for s in reversed(begun)
        }
        return cls(
            findings=sorted(findings, key=lambda found: not (urgent and found.kind == "kl_blowup")),
            doubts=[detectors.finding(s.kind, step, s.seen) for s in doubtful],
            past_limit=any(s.severity > 1 for s in doubtful),
            warnings=detectors.findings([s for s in symptoms if s.kind in warn_only], step)
            + [found for kind, found in beside.items() if all(kind != other.kind for other in findings)],
            urgent=urgent,
            symptoms=enforced,
            reading=reading,
            rollouts=rollouts,
        )

    @classmethod
    def non_finite(cls, step: int, where: str) -> "Verdict":
        return cls([detectors.finding("non_finite", step, f"Non-finite {where}")], urgent=True)

    @property
    def verified(self) -> bool:
        return not self.findings and not self.doubts

    def refusals(self, guarded: bool) -> list[Finding]:
        """Why these weights are not called healthy. The guards do not wait until a passed limit is sure."""
        return self.findings or self.doubts[: guarded and self.past_limit]

    @property
    def only_greedy(self) -> bool:
        """The sampled answers are sound, and the greedy ones are not."""
        alarming = [symptom for symptom in self.symptoms if symptom.alarming]
        return bool(alarming) and all(symptom.greedy for symptom in alarming)

    def is_sure(self, margin: float) -> bool:
        """More answers would not change it: all is `margin` standard errors clear of the limits."""
        if any(s.alarming and s.severity - margin * s.error > 1 for s in self.symptoms):
            return True
        return all(
            s.severity <= 0 or (s.severity < _CLEAR and s.severity + margin * s.error < 1)
            for s in self.symptoms
        )
