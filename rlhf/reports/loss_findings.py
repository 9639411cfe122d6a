"""Finds dead and spiking losses in a log."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from itertools import zip_longest
from statistics import median

import numpy as np

from rlhf.core.findings import Finding, Kind
from rlhf.guards.loss_watch import EPISODE_GAP, OVERFLOW, WINDOW, LossWatch
from rlhf.guards.series import SHORT
from rlhf.reports.episodes import Alarm, Episode
from rlhf.reports.log import Log, finite_values

RECOVERED_FACTOR = 3
OTHER_FIGURES = {
    "eval_loss": "evaluation loss",
    "actor_loss": "actor's loss",
    "reward": "reward",
    "kl": "KL",
    "token_kl": "KL",
    "entropy": "entropy",
    "answer_tokens": "answer length",
}
"""Those that no sound step leaves without a value."""
NAMES_SHOWN = 4


@dataclass
class _Run:
    """Alarms of one kind, close together. A dead run can raise one on each of a million rows."""

    first: Alarm
    last: Alarm
    count: int = 0


def loss_episodes(
    log: Log,
    column: str,
    watch: LossWatch,
    grad_norms: Iterable[float | None] = (),
    may_be_zero: bool = False,
) -> list[Episode]:
    """All three checks on `column`; any other figure only has to be finite."""
    runs: list[_Run] = []
    latest: dict[Kind, _Run] = {}
    for index, (row, norm) in enumerate(zip_longest(log.rows, grad_norms)):
        loss = row.values.get(column)
        found = watch.observe(row.step, None if may_be_zero and loss == 0 else loss, norm)
        if watch.zero_streak == 1 and index == len(log.rows) - 1 and column == "loss":
            found += watch.observe(row.step, 0.0, norm)  # the log was cut at its first zero
        for name, label in OTHER_FIGURES.items():
            if not found and not math.isfinite(row.values.get(name, 0.0)):
                found = LossWatch(label).observe(row.step, row.values[name])
        for finding in found:
            alarm = (index, finding)
            run = latest.get(finding.kind)
            if run is None or index - run.last[0] > EPISODE_GAP:
                since = watch.zero_since if finding.kind == "zero_loss" else finding.step
                run = latest[finding.kind] = _Run((index, replace(finding, step=since)), alarm)
                runs.append(run)
            run.last, run.count = alarm, run.count + 1
    episodes = [_episode(run, log, column) for run in runs]
    return episodes if "non_finite" in latest else episodes + _side_figures(log)


def some_of(names: Sequence[str]) -> str:
    more = f" and {len(names) - NAMES_SHOWN} more" if len(names) > NAMES_SHOWN else ""
    return ", ".join(names[:NAMES_SHOWN]) + more


def _side_figures(log: Log) -> list[Episode]:
    """A mean over some of the answers is NaN when a batch has none, so only a NaN that lasts is fatal."""
    first_steps: dict[str, int] = {}
    for name in sorted(log.rows.names - {"grad_norm"}):  # that one may be a loss scaler's overflow
        steps, values = log.rows.series(name).T
        if len(broken := steps[~np.isfinite(values)]):
            first_steps[name] = int(broken[0])
    if not first_steps:
        return []
    last = log.rows[-SHORT:]
    lasting = [
        name for name in first_steps if not any(math.isfinite(row.values.get(name, 0)) for row in last)
    ]
    if lasting:
        message = f"The log ends with no finite value for {some_of(lasting)}. {OVERFLOW}"
    else:
        message = (
            f"Some entries have no finite value for {some_of(list(first_steps))}. That is harmless in a mean "
            "over answers of which a batch may have none. Otherwise look for a division by zero."
        )
    step = min(first_steps[name] for name in lasting or first_steps)
    return [Episode(Finding("non_finite", step, message), fatal=bool(lasting))]


def _episode(run: _Run, log: Log, column: str) -> Episode:
    (start, finding), last = run.first, run.last[1]
    if run.count > 1:
        again = f" Seen {run.count:,} times, up to {log.step_name} {last.step}."
        finding = replace(finding, message=finding.message + again)
    if finding.kind != "loss_spike":
        return Episode(finding, fatal=True)
    before = [abs(loss) for loss in finite_values(log.rows[max(0, start - WINDOW) : start], column)]
    after = finite_values(log.rows[-WINDOW:], column)
    recovered = before and after and abs(after[-1]) <= RECOVERED_FACTOR * max(median(before), 1)
    return Episode(finding, fatal=not recovered)
