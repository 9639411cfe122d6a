"""Decides which of a finished run's states may be exported, and exports it."""

import math
from typing import Any

from rlhf.core.findings import Action, Event, Finding
from rlhf.guards.verdict import Verdict
from rlhf.loop.result import Result, Status
from rlhf.loop.selection import Admitted, choose_export, is_admitted
from rlhf.loop.summary import describe_gain
from rlhf.loop.supervisor import Supervisor
from rlhf.loop.task import Evaluation


def finish(supervisor: Supervisor, stop: Event | None) -> Result:
    step, guarded = supervisor.progress.step, supervisor.config.guards.enabled
    if stop is None:
        supervisor.timeline.save()
    last, verdict = supervisor.keeper.copy(supervisor.progress.weights_step), supervisor.admission()
    problem = None if stop else _final_check(supervisor, verdict)
    chosen: Admitted | None = Admitted(last, verdict)
    status: Status = "completed"
    if guarded:
        if problem and (verdict.urgent or not supervisor.monitor.policy.may_roll_back):
            stop = _decide(supervisor, problem, "stop", "The final check failed.")
        if stop:
            supervisor.timeline.roll_back()  # for the critic and the EMA
        chosen = choose_export(supervisor, last, verdict)
        if problem and not stop:
            if chosen and chosen.state.step:
                _decide(supervisor, problem, "rollback", f"Back to the {chosen.state}.")
            else:
                stop = _decide(supervisor, problem, "stop", "The final check failed.")
        status = "stopped" if stop else "completed"
    elif problem:
        status, stop = "degenerate", problem.decided("warn")
        if earlier := supervisor.recorder.healthy_result():
            return _beside_the_healthy(supervisor, stop, earlier)
    evaluation = _export(supervisor, chosen) if chosen else None
    message = _message(supervisor, status, stop, chosen, evaluation)
    report = evaluation.report | {"judge": chosen.verdict.reading} if evaluation and chosen else None
    return _ended(supervisor, status, step, chosen.state.step if chosen else None, message, report)


def _ended(
    supervisor: Supervisor,
    status: Status,
    step: int,
    exported: int | None,
    message: str,
    report: dict[str, Any] | None,
) -> Result:
    recorder, code = supervisor.recorder, 0 if status == "completed" else 3
    supervisor.timeline.checkpoints.wait()
    recorder.ending(
        {"status": status, "steps": step, "exported_step": exported, "message": message, "evaluation": report}
    )
    return Result(recorder.path, status, step, exported, message, recorder.events, report, code)


def _beside_the_healthy(supervisor: Supervisor, problem: Event, earlier: dict[str, Any]) -> Result:
    """What an earlier ending of this run exported as healthy is never replaced by worse."""
    lead, step, exported = supervisor.lead, supervisor.progress.step, earlier["exported_step"]
    supervisor.task.export(lead, supervisor.recorder.path / f"{lead}_degenerate")
    message = (
        f"The guards were off, and the model in {lead}_degenerate/ is degenerate ({problem.kind}). "
        f"{problem.message} {lead}/ still holds the healthy weights of step {exported}."
    )
    return _ended(supervisor, "degenerate", step, exported, message, earlier.get("evaluation"))


def _final_check(supervisor: Supervisor, verdict: Verdict) -> Finding | None:
    """The worst that is wrong with the last weights, if anything is."""
    problems = verdict.findings
    if supervisor.config.guards.enabled and not is_admitted(supervisor, verdict):
        problems = verdict.findings or verdict.doubts[:1]
    if not problems and not supervisor.progress.weights_step:
        events = supervisor.recorder.events
        seen = "Every update was skipped or undone: events.jsonl says why."
        problems = [Finding(events[-1].kind if events else "non_finite", supervisor.progress.step, seen)]
    supervisor.recorder.decisions([found.decided("warn") for found in (*problems, *verdict.warnings)])
    if not verdict.urgent:
        supervisor.recorder.decisions(supervisor.weigh_second_opinion())
    return problems[0] if problems else None


def _decide(supervisor: Supervisor, problem: Finding, action: Action, outcome: str) -> Event:
    event = problem.decided(action, outcome)
    supervisor.recorder.decisions([event])
    return event


def _export(supervisor: Supervisor, chosen: Admitted) -> Evaluation | None:
    """The chosen weights are in the actor. Returns their evaluation."""
    task, progress, folder = supervisor.task, supervisor.progress, supervisor.recorder.path
    for name, learner in task.learners.items():
        if supervisor.config.guards.enabled and learner.broken_weight():
            supervisor.recorder.observer.note(f"{name}/ is left out: its weights are not finite.")
        else:
            task.export(name, folder / name)
    evaluation = supervisor.evaluation(chosen.verdict)
    as_ema, as_best = f"{supervisor.lead}_ema", f"{supervisor.lead}_best"
    for name in (as_ema, as_best, f"{supervisor.lead}_degenerate"):
        supervisor.recorder.remove(name)  # from before a resume
    if "ema" in task.learners[supervisor.lead].fields:
        supervisor.place(supervisor.keeper.copy(progress.weights_step, "ema"))
        _export_if_admitted(supervisor, as_ema)
    best, reward = progress.best_step, evaluation.score if evaluation else -math.inf
    beats_export = progress.best_reward is not None and progress.best_reward > reward
    if (
        best is not None
        and best != chosen.state.step
        and beats_export
        and supervisor.timeline.checkpoints.is_whole(best)
    ):
        supervisor.timeline.restore(best)
        _export_if_admitted(supervisor, as_best)
    supervisor.place(chosen.state)
    return evaluation


def _export_if_admitted(supervisor: Supervisor, name: str) -> None:
    verdict, guarded = supervisor.admission(), supervisor.config.guards.enabled
    problems = [] if is_admitted(supervisor, verdict) else verdict.findings or verdict.doubts
    if problems:
        _decide(
            supervisor,
            problems[0],
            "warn",
            f"This is {name}/, which is {'left out' if guarded else 'exported'}.",
        )
    if not (problems and guarded):
        supervisor.task.export(supervisor.lead, supervisor.recorder.path / name)


def _message(
    supervisor: Supervisor,
    status: Status,
    stop: Event | None,
    chosen: Admitted | None,
    evaluation: Evaluation | None,
) -> str:
    step, rollbacks = supervisor.progress.step, supervisor.monitor.policy.rollbacks
    lead = supervisor.lead
    if stop and status == "degenerate":
        opening = f"The guards were off, and the model in {lead}/ is degenerate ({stop.kind}). {stop.message}"
    elif stop:
        opening = f"Stopped at step {step} ({stop.kind}). {stop.message}"
    else:
        opening = f"Trained {step} steps."
        if rollbacks:
            opening += f" It was rolled back {rollbacks} time{'s' * (rollbacks > 1)}: see events.jsonl."
    if chosen is None:
        return f"{opening} No {lead} was exported."
    if status != "degenerate":
        opening += f" {lead}/ holds the healthy {chosen.state}."
        for allowed in chosen.verdict.warnings:
            opening += f" It has a fault that the settings let pass ({allowed.kind}). {allowed.message}"
    lost_steps = chosen.state.step < step or rollbacks > 0
    return f"{opening} {describe_gain(evaluation, supervisor.monitor.has_warned, lost_steps)}"
