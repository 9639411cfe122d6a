"""The one verdict on a model, for the terminal, result.json, the report, the comparison and the card."""

from collections.abc import Collection, Mapping
from typing import Any

from rlhf.core.findings import Kind
from rlhf.reports.outcome import gain_of

_FAILED = {"degenerate": "degenerate", "stopped": "degenerate", "interrupted": "interrupted"}
"""By the status of a run."""
_NAMED_FAULTS = {
    "poor_start": "poor from the start",
    "poor_answers": "poor answers",
    "reward_hacked": "reward hacked",
}


def name_verdict(
    status: str, kinds: Collection[Kind], learned: bool | None, has_habits: bool, has_findings: bool
) -> str:
    """`kinds` are those of the warnings about the model itself. `learned` is None if it was not measured."""
    if status in _FAILED:
        return _FAILED[status]
    if named := [name for kind, name in _NAMED_FAULTS.items() if kind in kinds]:
        return ", ".join(named)
    if learned is False:
        return "changed, with no gain" if has_habits else "learned nothing"
    return "healthy, with findings" if kinds or has_findings else "healthy"


def verdict_of(outcome: Mapping[str, Any]) -> str:
    """For a model that is judged outside a run: by an audit, an evaluation, or the export of a checkpoint."""
    status = "degenerate" if outcome["findings"] else "completed"
    kinds = [warning["kind"] for warning in outcome["warnings"]]
    return name_verdict(status, kinds, has_gained(outcome), bool(outcome.get("habits")), has_findings=False)


def has_gained(evaluation: Mapping[str, Any] | None) -> bool | None:
    gain = gain_of(dict(evaluation or {}))
    return gain and gain.low is not None and gain.low > 0


def tone_of(verdict: str) -> str:
    return {"degenerate": "red", "healthy": "green"}.get(verdict, "yellow")
