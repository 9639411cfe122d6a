"""Finds dead and spiking losses in a log."""

import math
from collections.abc import Iterable
from dataclasses import dataclass, replace
from itertools import zip_longest
from statistics import median

from rlhf.core.findings import Kind
from rlhf.guards.loss_watch import EPISODE_GAP, WINDOW, LossWatch
from rlhf.reports.episodes import Alarm, Episode
from rlhf.reports.log import Log, finite_values

RECOVERED_FACTOR = 3
OTHER_FIGURES = {
    "eval_loss": "evaluation loss",
    "actor_loss": "actor's loss",
    "reward": "reward",
    "kl": "KL",
    "entropy": "entropy",
    "answer_tokens": "answer length",
}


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
            found += watch.observe(row.step, 0.0)  # the log was cut at its first zero
        for name, label in OTHER_FIGURES.items():
            if not found and not math.isfinite(row.values.get(name, 0.0)):
                found = LossWatch(label).observe(row.step, row.values[name])
        for finding in found:
            alarm = (
                index,
                replace(finding, step=watch.zero_since) if finding.kind == "zero_loss" else finding,
            )
            run = latest.get(finding.kind)
            if run is None or index - run.last[0] > EPISODE_GAP:
                run = latest[finding.kind] = _Run(alarm, alarm)
                runs.append(run)
            run.last, run.count = alarm, run.count + 1
    return [_episode(run, log, column) for run in runs]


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
