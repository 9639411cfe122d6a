"""What `transformers.Trainer` prints, and its `trainer_state.json`."""

import json
import math
import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import groupby, pairwise
from pathlib import Path

from rlhf.guards.loss_watch import TRAINING_SPIKE_FACTOR, LossWatch
from rlhf.report.diagnosis import Diagnosis
from rlhf.report.episodes import Episode
from rlhf.report.log import Log, LogFile, Row, numbers
from rlhf.report.loss_findings import loss_episodes

SCALER_BACK_OFF = 20
"""A loss scaler can overflow on about this many steps in a row while it finds its scale."""
OVERFLOWS_AT_END = 3
FILTER_ADVICE = (
    " transformers.Trainer hides NaN by default: set logging_nan_inf_filter=False, or add "
    "rlhf.GuardCallback()."
)

_RECORD = re.compile(r"\{[^{}]*\}")
# Printed dictionaries are neither JSON nor Python: nan is bare, and values may be quoted or wrapped.
_FIELD = re.compile(r"""['"]([\w/.-]+)['"]:\s*(?:[\w.]+\()?['"]?([-+\w.]+)""")
_PROGRESS = re.compile(r"\|\s*(\d+)/\d+ \[")


@dataclass
class _Entry:
    values: dict[str, float]
    bar_before: int | None = None
    bar_after: int | None = None


def diagnose_output(file: LogFile) -> Diagnosis | None:
    entries: list[_Entry] = []
    bar = None
    for line in file.lines():
        if progress := _PROGRESS.search(line):
            bar = int(progress[1])
            if entries and entries[-1].bar_after is None:
                entries[-1].bar_after = bar
        if "loss" in line:
            entries += [_Entry(numbers(dict(_FIELD.findall(text))), bar) for text in _RECORD.findall(line)]
    return _diagnosis(file.path, "transformers.Trainer output", entries)


def diagnose_state(file: LogFile) -> Diagnosis | None:
    lines = file.lines()
    first = next((line for line in lines if line.strip()), "")
    if not first.lstrip().startswith("{"):
        return None
    try:
        history = json.loads(first + "".join(lines)).get("log_history")
    except (ValueError, RecursionError):
        return None
    if not isinstance(history, list):
        return None
    entries = [_Entry(numbers(record)) for record in history if isinstance(record, dict)]
    return _diagnosis(file.path, "transformers.Trainer state", entries)


def _diagnosis(path: Path, source: str, entries: list[_Entry]) -> Diagnosis | None:
    entries = _with_losses(entries)
    if not entries:
        return None
    steps = _steps(entries)
    numbered = zip(steps or range(1, len(entries) + 1), entries, strict=True)
    rows = [Row(step, entry.values) for step, entry in numbered]
    log = Log(path, source, rows, step_name="step" if steps else "log entry")
    watch = LossWatch(spike_factor=TRAINING_SPIKE_FACTOR)
    episodes = loss_episodes(log, "loss", watch, _telling_grad_norms(rows))
    return Diagnosis.of(log, [_with_advice(episode) for episode in episodes])


def _with_advice(episode: Episode) -> Episode:
    advice = FILTER_ADVICE if episode.finding.kind == "zero_loss" else ""
    return replace(episode, finding=replace(episode.finding, message=episode.finding.message + advice))


def _with_losses(entries: list[_Entry]) -> list[_Entry]:
    """One entry for each training loss, with the evaluation that followed it folded in."""
    kept: list[_Entry] = []
    for entry in entries:
        values = entry.values
        if "loss" in values:
            if "lr" in values:
                values.setdefault("learning_rate", values["lr"])
            kept.append(entry)
        elif "eval_loss" in values:
            if kept and _shares_step(kept[-1].values, values):
                kept[-1].values["eval_loss"] = values["eval_loss"]
            else:
                kept.append(entry)
    # A run shorter than `logging_steps` prints only its closing average.
    closing = [entry.values for entry in entries if "train_loss" in entry.values]
    return kept or [_Entry(values | {"loss": values["train_loss"]}) for values in closing]


def _shares_step(earlier: dict[str, float], evaluation: dict[str, float]) -> bool:
    return "eval_loss" not in earlier and earlier.get("step") == evaluation.get("step")


def _steps(entries: list[_Entry]) -> list[int] | None:
    """Printed lines hold no step, but a progress bar is drawn again right after each."""
    logged = [entry.values.get("step", entry.values.get("global_step")) for entry in entries]
    for candidate in (logged, [e.bar_after for e in entries], [e.bar_before for e in entries]):
        steps = [int(step) for step in candidate if step is not None and 0 <= step < 2**53]
        if len(steps) == len(entries) and all(a < b for a, b in pairwise(steps)):
            return steps
    return None


def _telling_grad_norms(rows: Sequence[Row]) -> list[float | None]:
    """The logged norms, less a scaler's ordinary overflows and the stale norms that DeepSpeed repeats."""
    norms: list[float | None] = []
    measured = [row for row in rows if "grad_norm" in row.values]
    ordinary: set[int] = set()
    for finite, streak in groupby(measured, lambda row: math.isfinite(row.values["grad_norm"])):
        overflows = [] if finite else list(streak)
        if overflows and _is_ordinary(overflows, at_end=overflows[-1] is measured[-1]):
            ordinary.update(row.step for row in overflows)
    previous = None
    for row in rows:
        norm = row.values.get("grad_norm")
        stale = norm is not None and math.isfinite(norm) and norm == previous
        norms.append(None if stale or row.step in ordinary else norm)
        previous = previous if norm is None else norm
    return norms


def _is_ordinary(overflows: list[Row], *, at_end: bool) -> bool:
    plausible = all(0 < abs(row.values.get("loss", 1.0)) < 1e4 for row in overflows)
    return plausible and len(overflows) < (OVERFLOWS_AT_END if at_end else SCALER_BACK_OFF)
