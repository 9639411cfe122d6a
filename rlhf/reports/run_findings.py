"""What went wrong in one of our runs: from its guards' record where there is one, else from its metrics."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace

from rlhf.core.estimate import Estimate
from rlhf.core.findings import Event, Finding, finding
from rlhf.guards import limits, measures, trends
from rlhf.guards.detectors import constant_reward, diverging_critic
from rlhf.guards.history import History
from rlhf.guards.loss_watch import LossWatch
from rlhf.reports.diagnosis import Diagnosis
from rlhf.reports.episodes import Alarm, Episode, group, window_ends, window_episodes
from rlhf.reports.log import Log, Row, Rows, finite_values
from rlhf.reports.loss_findings import loss_episodes
from rlhf.reports.trend_findings import trend_episodes

WINDOW = 10
REFERENCE_ROWS = 20
REWARD_ROWS = 32
EVENT_GAP = 100
"""Wider than the gap between probes and between repeated warnings."""
GRAVITY = {"warn": 1, "skip": 1, "tighten": 2, "rollback": 3, "stop": 4}
FAILED = ("stopped", "degenerate")


def diagnose_run(log: Log) -> Diagnosis:
    recorded = _recorded_findings(log.events)
    failed = log.ending is not None and log.ending.status in FAILED
    if log.ending is not None and (recorded or not failed):
        return Diagnosis(log, recorded, failed)

    rolled_back = max((event.step for event in log.events if event.action == "rollback"), default=-1)
    current = log.rows if rolled_back < 0 else Rows(row for row in log.rows if row.step > rolled_back)
    episodes = _measured_episodes(log, current)
    detectors = [*trends.ANSWER_COLLAPSE, trends.runaway_kl]
    detectors += [] if log.guarded else [*trends.COLLAPSE, trends.task_too_hard]
    kinds = {episode.finding.kind for episode in episodes}
    episodes += [
        e for e in trend_episodes(current, trends.Settings(), detectors) if e.finding.kind not in kinds
    ]
    if log.guarded:
        # The guards have judged the past, and a fresh probe knows more than the metrics do.
        vouched = any(row.values.get("probe/healthy") for row in current[-WINDOW:])
        episodes = [episode for episode in episodes if episode.fatal and not vouched]
    else:
        episodes += loss_episodes(log, "critic_loss", LossWatch("critic's loss"))
    known = {event.kind for event in log.events if log.rows and event.step >= log.rows[-1].step - EVENT_GAP}
    measured = [episode.finding for episode in episodes if episode.finding.kind not in known]
    probes = current.series("probe/healthy")[:, 1]
    degenerate = failed or probes[-1:].tolist() == [0] or any(episode.fatal for episode in episodes)
    return Diagnosis(log, recorded + measured, degenerate)


def _recorded_findings(events: Sequence[Event]) -> list[Finding]:
    """Each episode at its first step, in the words of its gravest event."""
    findings = []
    for run in group(((event.step, event) for event in events), EVENT_GAP):
        decisions = [event for _, event in run]
        message = max(decisions, key=lambda event: GRAVITY.get(event.action, 0)).message
        if len(decisions) > 1:
            counts = Counter(event.action for event in decisions)
            actions = ", ".join(f"{action} ×{count}" for action, count in counts.items())
            message += f" (Steps {decisions[0].step} to {decisions[-1].step}: {actions}.)"
        findings.append(Finding(decisions[0].kind, decisions[0].step, message))
    return findings


def _measured_episodes(log: Log, rows: Sequence[Row]) -> list[Episode]:
    start = log.rows[: min(REFERENCE_ROWS, max(2, len(log.rows) // 4))]
    usual = Estimate.of(finite_values(start, "empty_share"))
    if "empty_share" in log.reference:
        usual = Estimate(log.reference["empty_share"])
    alarms: list[Alarm] = []
    for end in window_ends(len(rows), WINDOW):
        recent = rows[max(0, end - WINDOW) : end]
        step, found = recent[-1].step, []
        empty = limits.symptom(measures.empty, Estimate.of(finite_values(recent, "empty_share")), usual)
        if empty.is_past(1):
            found.append(finding(empty.kind, step, empty.seen))
        rewards = finite_values(rows[max(0, end - REWARD_ROWS) : end], "reward")
        history = History(signals=rewards, critic_losses=finite_values(recent, "critic_loss"))
        found += diverging_critic(history, step) + constant_reward(history, step)
        found += _lost_losses(recent, start)
        alarms += [(end, each) for each in found]
    # A constant reward may only mean that the task is solved.
    return [
        replace(episode, fatal=False) if episode.finding.kind == "reward_saturation" else episode
        for episode in window_episodes(alarms, len(rows), WINDOW)
    ]


def _lost_losses(recent: Sequence[Row], start: Sequence[Row]) -> list[Finding]:
    """Strict JSON writes NaN as null, so a loss that goes missing for good is one that is not finite."""
    for name in ("actor_loss", "critic_loss"):
        if (
            len(recent) == WINDOW
            and finite_values(start, name)
            and not any(name in row.values for row in recent)
        ):
            seen = f"{name} has been null for {WINDOW} steps in a row"
            return [finding("non_finite", recent[-1].step, seen)]
    return []
