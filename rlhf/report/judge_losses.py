"""Finds dead and spiking losses in a log."""

import math
from collections.abc import Sequence
from dataclasses import replace
from itertools import groupby
from statistics import median

from rlhf.guards.losses import EPISODE_GAP, TRAINING_SPIKE_FACTOR, WINDOW, LossWatch
from rlhf.report.episodes import Alarm, Episode, group
from rlhf.report.log import Log, Row

SCALER_BACK_OFF = 20
"""A loss scaler can overflow on about this many steps in a row while it finds its scale."""
OVERFLOWS_AT_END = 3
RECOVERED_FACTOR = 3
OTHER_FIGURES = {"eval_loss": "evaluation loss", "actor_loss": "actor's loss", "reward": "reward", "kl": "KL"}
FILTER_ADVICE = (
    " transformers.Trainer hides NaN by default: set logging_nan_inf_filter=False, or add "
    "rlhf.GuardCallback()."
)


def judge_trainer_log(log: Log) -> list[Episode]:
    watch = LossWatch(spike_factor=TRAINING_SPIKE_FACTOR)
    episodes = loss_episodes(log, "loss", watch, _telling_grad_norms(log.rows))
    for index, episode in enumerate(episodes):
        if episode.finding.kind == "zero_loss":
            explained = replace(episode.finding, message=episode.finding.message + FILTER_ADVICE)
            episodes[index] = replace(episode, finding=explained)
    return episodes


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
    before, after = (
        _sizes(log.rows[max(0, start - WINDOW) : start], column),
        _sizes(log.rows[-WINDOW:], column),
    )
    return Episode(
        finding, fatal=not before or not after or after[-1] > RECOVERED_FACTOR * max(median(before), 1)
    )


def _sizes(rows: Sequence[Row], column: str) -> list[float]:
    return [abs(row.values[column]) for row in rows if math.isfinite(row.values.get(column, math.nan))]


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
