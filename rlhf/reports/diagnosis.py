"""What is known about a run once its log has been read and judged."""

from dataclasses import asdict, dataclass
from typing import Any

from rlhf.core.findings import Finding
from rlhf.reports.episodes import Episode
from rlhf.reports.log import Log
from rlhf.reports.verdict import name_verdict, tone_of


@dataclass(frozen=True)
class Diagnosis:
    log: Log
    findings: list[Finding]
    """At most one for each kind and episode, in order of step."""
    degenerate: bool

    def __post_init__(self) -> None:
        self.findings.sort(key=lambda finding: finding.step)

    @classmethod
    def of(cls, log: Log, episodes: list[Episode]) -> "Diagnosis":
        return cls(log, [episode.finding for episode in episodes], any(episode.fatal for episode in episodes))

    @property
    def verdict(self) -> str:
        if end := self.log.ending:
            has_habits = bool((self.log.evaluation or {}).get("habits"))
            return name_verdict(end.status, end.warnings, end.learned, has_habits, bool(self.findings))
        if self.degenerate:
            return "degenerate"
        if self.log.stall:
            return "stalled"
        if not self.log.rows:
            return "no steps logged"
        if self.log.unjudged:
            return "not fully judged"
        return "healthy, with findings" if self.findings else "healthy"

    @property
    def tone(self) -> str:
        return tone_of(self.verdict)

    @property
    def summary(self) -> str:
        """The verdict's reason, in a sentence or two."""
        state = self.log.stall or self.log.live
        return f"{state} {self._reason}" if state else self._reason

    @property
    def _reason(self) -> str:
        log = self.log
        if log.ending and log.ending.message:
            return log.ending.message
        if not log.rows:
            return "There is nothing to judge yet."
        span = f"up to {log.step_name} {log.rows[-1].step:,}"
        kinds = ", ".join(dict.fromkeys(finding.kind for finding in self.findings))
        if self.degenerate and not kinds:
            return "The run did not end healthy." if log.ending else "The latest check of its answers failed."
        if log.unjudged and not self.degenerate:
            return f"{log.unjudged} The rest shows {kinds or 'nothing wrong'}, {span}."
        if not kinds:
            return f"Nothing is wrong in the log, {span}."
        return f"The log shows {kinds}, {span}." + ("" if self.degenerate else " The run went on from there.")

    def as_json(self) -> dict[str, Any]:
        log = self.log
        return {
            "path": str(log.path),
            "source": log.source,
            "verdict": self.verdict,
            "degenerate": self.degenerate,
            "summary": self.summary,
            "status": log.ending.status if log.ending else None,
            "step_name": log.step_name,
            "last_step": log.rows[-1].step if log.rows else None,
            "live": log.live and asdict(log.live),
            "evaluation": log.evaluation,
            "findings": [asdict(finding) for finding in self.findings],
            "notes": log.notes,
        }
