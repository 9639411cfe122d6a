"""Several runs side by side: the settings that differ, and what came of each."""

import json
import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from rlhf.config.differences import differences
from rlhf.config.reward import REWARD_KINDS
from rlhf.config.sharing import shareable
from rlhf.core.errors import InputError
from rlhf.reports.diagnose import diagnose
from rlhf.reports.diagnosis import Diagnosis
from rlhf.reports.outcome import UNIT, Figures, before_and_after, gain_of

_HABITS_NAMED = 3
_YARDSTICKS = (*(f"reward.{key}" for key in (*REWARD_KINDS, "label")), "data.path")


@dataclass(frozen=True)
class Comparison:
    runs: dict[str, Diagnosis]
    """By the shortest names that tell their folders apart."""
    settings: dict[str, list[Any]]
    """Those that differ."""

    @classmethod
    def of(cls, paths: list[Path]) -> "Comparison":
        places = [path.expanduser().resolve() for path in paths]
        if len(set(places)) < max(2, len(places)):
            raise InputError("Give two or more runs to compare, each of them once.")
        common = Path(os.path.commonpath([place.parent for place in places]))
        runs = {str(place.relative_to(common)): diagnose(place) for place in places}
        changed = differences([shareable(run.log.settings) for run in runs.values()])
        changed.pop("output_dir", None)
        return cls(runs, changed)

    @property
    def degenerate(self) -> bool:
        return any(run.degenerate for run in self.runs.values())

    @property
    def notes(self) -> list[str]:
        notes = [f"A gain is in {UNIT}, unless it says points."]
        if unlike := [key for key in self.settings if key.startswith((*_YARDSTICKS, "actor.model"))]:
            notes.append(f"The runs differ in {', '.join(unlike)}, so their gains have no common measure.")
        return notes

    def settings_table(self) -> Figures:
        rows = [[key, *map(_as_written, values)] for key, values in self.settings.items()]
        return Figures(["Settings that differ", *self.runs], rows)

    def results_table(self) -> Figures:
        results = [_results(run) for run in self.runs.values()]
        labels = dict.fromkeys(label for result in results for label in result)
        rows = [[label, *(result.get(label, "–") for result in results)] for label in labels]
        return Figures(["Results", *self.runs], rows)

    def as_json(self) -> dict[str, Any]:
        runs = [{"name": name, **run.as_json()} for name, run in self.runs.items()]
        findings = [finding | {"run": run["name"]} for run in runs for finding in run["findings"]]
        return {"findings": findings, "runs": runs, "settings": self.settings, "notes": self.notes}


def _as_written(value: Any) -> str:
    return value if isinstance(value, str) else json.dumps(value, default=str)


def _results(run: Diagnosis) -> dict[str, str]:
    log = run.log
    results = {
        "Verdict": run.verdict + ", still running" * bool(log.live),
        "Findings": ", ".join(dict.fromkeys(finding.kind for finding in run.findings)) or "none",
        "Steps": f"{log.rows[-1].step:,}" if log.rows else "0",
    }
    if log.ending and log.ending.exported_step is not None:
        results["Exported step"] = f"{log.ending.exported_step:,}"
        if log.ending.is_blend:
            results["Exported step"] += f": the {log.ending.exported}"
    if log.evaluation:
        rows = before_and_after(log.evaluation).rows
        results |= {label: " → ".join(filter(None, figures)) for label, *figures in rows}
        if gain := gain_of(log.evaluation):
            results |= {
                "Gain": f"{gain.mean:+.2f}{' points' * (gain.unit != UNIT)}",
                "95% interval": gain.interval,
            }
        if "habits" in log.evaluation:
            named = [habit["description"] for habit in log.evaluation["habits"][:_HABITS_NAMED]]
            results["Habits"] = "; ".join(named) or "none"
    return results
