"""Takes a run to its end, decides which of its states may be exported, and exports it."""

import signal
from contextlib import closing

from rlhf.core.errors import RewardError
from rlhf.core.findings import Event
from rlhf.loop.result import Result, Status
from rlhf.loop.signals import catching_signals
from rlhf.loop.trainer import Trainer


def run_to_the_end(trainer: Trainer) -> Result:
    recorder, ranks = trainer.recorder, trainer.task.engine.ranks
    with closing(recorder), catching_signals() as caught:
        recorder.observer.started(recorder.path, trainer.progress.step, trainer.total_steps)
        try:
            stop = trainer.run(interrupted=lambda: any(ranks.gather(bool(caught))))
        except RewardError as error:
            raise RewardError(_suspend(trainer, str(error), exit_code=2).message) from error
        if stop is None and not trainer.is_done:
            number = max(ranks.gather(max(caught, default=0)))
            return _suspend(trainer, f"Interrupted by {signal.Signals(number).name}.", 128 + number)
        return finish(trainer, stop)


def finish(trainer: Trainer, stop: Event | None) -> Result:
    step = trainer.progress.step
    status: Status = "completed"
    message = f"Trained {step} steps. The actor is healthy with no floor."
    if stop is None:
        trainer.timeline.save()
        stop = _final_check(trainer)
    exported: int | None = trainer.progress.weights_step
    if stop is not None and trainer.config.guards.enabled:
        status, exported = "stopped", trainer.roll_back()
        kept = (
            "No actor was exported."
            if exported is None
            else f"actor/ holds the healthy weights of step {exported}."
        )
        message = f"Stopped at step {step} ({stop.kind}). {stop.message} {kept}"
    elif stop is not None:
        status = "degenerate"
        message = f"The guards were off, and the actor in actor/ is degenerate ({stop.kind}). {stop.message}"
    elif rollbacks := trainer.monitor.policy.rollbacks:
        message += f" It was rolled back {rollbacks} time{'s' * (rollbacks > 1)}: see events.jsonl."
    evaluation = None
    if exported is not None:
        _export(trainer)
        evaluation = trainer.evaluation()
        _export_best(trainer, exported, evaluation["actor"]["reward"] if evaluation else None)
    ending = {"status": status, "steps": step, "exported_step": exported, "message": message}
    trainer.recorder.ending({**ending, "evaluation": evaluation})
    code = 0 if status == "completed" else 3
    return Result(
        trainer.recorder.path, status, step, exported, message, trainer.recorder.events, evaluation, code
    )


def _suspend(trainer: Trainer, cause: str, exit_code: int) -> Result:
    trainer.timeline.save()
    step, folder = trainer.progress.step, trainer.recorder.path
    message = f"{cause} Step {trainer.timeline.saved_step} is saved in {folder}: go on with --resume."
    trainer.recorder.ending(
        {"status": "interrupted", "steps": step, "exported_step": None, "message": message}
    )
    return Result(folder, "interrupted", step, None, message, trainer.recorder.events, None, exit_code)


def _final_check(trainer: Trainer) -> Event | None:
    verdict, step = trainer.verdict(), trainer.progress.step
    # After trouble, a state that is merely short of an alarm is not trusted.
    problems = verdict.findings or (verdict.doubts if trainer.monitor.policy.ever_tightened else [])
    events = [problem.decided("warn") for problem in problems]
    if not trainer.task.learners["actor"].updates and not events:
        kind = trainer.recorder.events[-1].kind if trainer.recorder.events else "non_finite"
        events = [Event(step, kind, "warn", "Every update was skipped or undone: events.jsonl says why.")]
    if events and trainer.config.guards.enabled:
        events.append(Event(step, events[0].kind, "stop", f"The final check failed. {events[0].message}"))
    trainer.recorder.decisions(events)
    return (events[-1] if trainer.config.guards.enabled else events[0]) if events else None


def _export(trainer: Trainer) -> None:
    task, folder = trainer.task, trainer.recorder.path
    trainer.recorder.remove("actor_best")  # from before a resume
    for name in task.learners:
        task.export(name, folder / name)
    if task.config.actor.ema:
        task.export("actor", folder / "actor_ema", field="ema")


def _export_best(trainer: Trainer, exported: int, reward: float | None) -> None:
    best, best_reward = trainer.progress.best_step, trainer.progress.best_reward
    if best is None or best_reward is None or best == exported:
        return
    if (reward is None or not reward >= best_reward) and trainer.timeline.checkpoints.is_whole(best):
        trainer.timeline.restore(best)
        trainer.task.export("actor", trainer.recorder.path / "actor_best")
