"""Has a finished run's last weights judged, exports those that are admitted, and says what they are."""

from dataclasses import asdict
from typing import Any

from rlhf.core.findings import Action, Event, Finding
from rlhf.guards.limits import Verdict
from rlhf.loop.result import Result, Status
from rlhf.loop.snapshots import Admitted
from rlhf.loop.summary import describe_export, describe_gain
from rlhf.loop.supervisor import Supervisor
from rlhf.loop.task import Evaluation


def finish(supervisor: Supervisor, stop: Event | None) -> Result:
    snapshots, step = supervisor.snapshots, supervisor.progress.step
    if stop is None:
        supervisor.timeline.save()
    last, verdict = snapshots.of_present(supervisor.progress.weights_step), snapshots.verdict(step, "admit")
    refusals = supervisor.refusals(verdict)
    problem = None if stop else _final_check(supervisor, refusals, verdict)
    chosen: Admitted | None = Admitted(last, verdict)
    status: Status = "completed"
    if supervisor.config.guards.enabled:
        if problem and (verdict.condition == "damaged" or not supervisor.may_roll_back):
            stop = _decide(supervisor, problem, "stop", "The final check failed.")
        if stop:
            snapshots.restore_checkpoint()  # for the critic and the EMA
            snapshots.place(last)
        if refusals:
            chosen = snapshots.admitted_before(last, step)
        if problem and not stop and not (chosen and chosen.snapshot.step):
            stop = _decide(supervisor, problem, "stop", "The final check failed.")
        status = "stopped" if stop else "completed"
    elif problem:
        status, stop = "degenerate", problem.decided("warn")
        if earlier := supervisor.recorder.healthy_result():
            return _beside_the_healthy(supervisor, stop, earlier)
    message = _opening(supervisor, status, stop)
    if chosen is None:
        return _ended(supervisor, status, f"{message} No {supervisor.lead} was exported.", {})
    chosen, evaluation = _export(supervisor, chosen, went_back=chosen.snapshot is not last)
    if problem and not stop:
        _decide(supervisor, problem, "rollback", f"Back to the {chosen.snapshot}.")
    habits, hacks = evaluation.habits(step) if evaluation and evaluation.habits else ([], [])
    supervisor.recorder.decisions(supervisor.monitor.warn(hacks, always=True))
    if status != "degenerate":
        message += f" {describe_export(supervisor.lead, chosen, is_hacked=bool(hacks))}"
    lost_steps = chosen.snapshot.step < step or supervisor.state.rollbacks > 0
    message += f" {describe_gain(evaluation, supervisor.monitor.has_warned, lost_steps, habits)}"
    message += "".join(f" The reward is hacked (reward_hacked). {hack.message}" for hack in hacks)
    report = evaluation and evaluation.report | {"judge": chosen.verdict.reading}
    export = {
        "exported_step": chosen.snapshot.step,
        "exported": str(chosen.snapshot),
        "learned": evaluation.has_learned if evaluation and (evaluation.gain or evaluation.habits) else None,
        "evaluation": report | {"habits": habits} if report and evaluation and evaluation.habits else report,
        "warnings": [asdict(each) for each in (*chosen.verdict.warnings, *hacks)],
    }
    return _ended(supervisor, status, message, export)


def _final_check(supervisor: Supervisor, problems: list[Finding], verdict: Verdict) -> Finding | None:
    """The worst that is wrong with the last weights, if anything is."""
    if not problems and not supervisor.progress.weights_step:
        events = supervisor.recorder.events
        seen = "Every update was skipped or undone: events.jsonl says why."
        problems = [Finding(events[-1].kind if events else "non_finite", supervisor.progress.step, seen)]
    monitor = supervisor.monitor
    supervisor.recorder.decisions(monitor.warn(problems, always=True) + monitor.warn(verdict.warnings))
    return problems[0] if problems else None


def _export(supervisor: Supervisor, chosen: Admitted, went_back: bool) -> tuple[Admitted, Evaluation | None]:
    """The chosen weights are in the actor. The best ones take their place if the run has lost ground."""
    task, snapshots, recorder = supervisor.task, supervisor.snapshots, supervisor.recorder
    lead, guarded = supervisor.lead, supervisor.config.guards.enabled
    for name in ("ema", "best", "degenerate"):
        recorder.remove(f"{lead}_{name}")  # from before a resume
    evaluation = supervisor.evaluate(chosen.verdict)
    recorder.decisions(supervisor.weigh_second_opinion(evaluation))
    has_fallen = supervisor.monitor.has_warned("reward_overoptimized", "reward_collapse")
    prefers_best = guarded and (went_back or has_fallen or supervisor.state.is_holding_back)
    better = None
    # With a second opinion there is no actor_best/: its peak matters only once it has fallen.
    if evaluation and (prefers_best or not supervisor.config.eval.reward):
        best = snapshots.admitted_best(supervisor.score(evaluation), supervisor.progress.step)
        if best and prefers_best:
            chosen, evaluation = best, supervisor.evaluate(best.verdict)
        else:
            better = best
    if snapshots.present is not chosen.snapshot:
        snapshots.place(chosen.snapshot)
    # The run's own export comes first, so that it is there if another runs out of memory or disk.
    for name, learner in task.learners.items():
        if guarded and learner.broken_weight():
            recorder.observer.note(f"{name}/ is left out: its weights are not finite.")
        else:
            task.export(name, recorder.path / name)
    if better:
        snapshots.place(better.snapshot)
        task.export(lead, recorder.path / f"{lead}_best")
    if "ema" in task.learners[lead].fields:
        _export_average(supervisor)
    if snapshots.present is not chosen.snapshot:
        snapshots.place(chosen.snapshot)
    return chosen, evaluation


def _export_average(supervisor: Supervisor) -> None:
    snapshots, name, guarded = (
        supervisor.snapshots,
        f"{supervisor.lead}_ema",
        supervisor.config.guards.enabled,
    )
    snapshots.place(snapshots.take(supervisor.progress.weights_step, "ema"))
    if problems := supervisor.refusals(snapshots.verdict(supervisor.progress.step, "admit")):
        outcome = f"This is {name}/, which is {'left out' if guarded else 'exported'}."
        _decide(supervisor, problems[0], "warn", outcome)
    if not (problems and guarded):
        supervisor.task.export(supervisor.lead, supervisor.recorder.path / name)


def _beside_the_healthy(supervisor: Supervisor, problem: Event, earlier: dict[str, Any]) -> Result:
    """What an earlier ending of this run exported as healthy is never replaced by worse."""
    lead, exported = supervisor.lead, earlier["exported_step"]
    supervisor.task.export(lead, supervisor.recorder.path / f"{lead}_degenerate")
    message = (
        f"The guards were off, and the model in {lead}_degenerate/ is degenerate ({problem.kind}). "
        f"{problem.message} {lead}/ still holds the healthy weights of step {exported}."
    )
    return _ended(supervisor, "degenerate", message, earlier)


def _opening(supervisor: Supervisor, status: Status, stop: Event | None) -> str:
    step, rollbacks, lead = supervisor.progress.step, supervisor.state.rollbacks, supervisor.lead
    if stop and status == "degenerate":
        return f"The guards were off, and the model in {lead}/ is degenerate ({stop.kind}). {stop.message}"
    if stop:
        return f"Stopped at step {step} ({stop.kind}). {stop.message}"
    if rollbacks:
        times = f"{rollbacks} time{'s' * (rollbacks > 1)}"
        return f"Trained {step} steps. It was rolled back {times}: see events.jsonl."
    return f"Trained {step} steps."


def _decide(supervisor: Supervisor, problem: Finding, action: Action, outcome: str) -> Event:
    event = problem.decided(action, outcome)
    supervisor.recorder.decisions([event])
    return event


def _ended(supervisor: Supervisor, status: Status, message: str, export: dict[str, Any]) -> Result:
    """`export` is what result.json says of the exported weights, if there are any."""
    recorder, step, code = supervisor.recorder, supervisor.progress.step, 0 if status == "completed" else 3
    supervisor.timeline.checkpoints.wait()
    result: dict[str, Any] = {"exported_step": None, "evaluation": None, "warnings": []} | export
    verdict = recorder.ending(result | {"status": status, "steps": step, "message": message})
    exported, evaluation = result["exported_step"], result["evaluation"]
    return Result(recorder.path, status, step, exported, message, recorder.events, evaluation, code, verdict)
