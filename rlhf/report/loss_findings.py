"""Finds dead and spiking losses in a log."""

import math
from collections.abc import Sequence
from dataclasses import replace
from statistics import median

from rlhf.guards.loss_watch import EPISODE_GAP, WINDOW, LossWatch
from rlhf.report.episodes import Alarm, Episode, group
from rlhf.report.log import Log, finite_values

RECOVERED_FACTOR = 3
OTHER_FIGURES = {"eval_loss": "evaluation loss", "actor_loss": "actor's loss", "reward": "reward", "kl": "KL"}


def loss_episodes(
    log: Log, column: str, watch: LossWatch, grad_norms: Sequence[float | None] = ()
) -> list[Episode]:
    """All three checks on `column`; any other loss, reward or KL only has to be finite."""
    alarms: list[Alarm] = []
    for index, row in enumerate(log.rows):
        found = watch.observe(row.step, row.values.get(column), grad_norms[index] if grad_norms else None)
        if index == len(log.rows) - 1 and watch.zero_streak == 1 and column == "loss":
            found += watch.observe(row.step, 0.0)  # the log was cut at its first zero
        for name, label in OTHER_FIGURES.items():
            if not found and not math.isfinite(row.values.get(name, 0.0)):
                found = LossWatch(label).observe(row.step, row.values[name])
        alarms += [(index, replace(f, step=watch.zero_since) if f.kind == "zero_loss" else f) for f in found]
    return [_episode(run, log, column) for run in group(alarms, EPISODE_GAP)]


def _episode(run: list[Alarm], log: Log, column: str) -> Episode:
    (start, finding), last = run[0], run[-1][1]
    if len(run) > 1:
        again = f" Seen {len(run):,} times, up to {log.step_name} {last.step}."
        finding = replace(finding, message=finding.message + again)
    if finding.kind != "loss_spike":
        return Episode(finding, fatal=True)
    before = [abs(loss) for loss in finite_values(log.rows[max(0, start - WINDOW) : start], column)]
    after = finite_values(log.rows[-WINDOW:], column)
    recovered = before and after and abs(after[-1]) <= RECOVERED_FACTOR * max(median(before), 1)
    return Episode(finding, fatal=not recovered)
