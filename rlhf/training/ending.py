"""Decides which state of a run may be exported, and exports it."""

from rlhf.guards.findings import Event
from rlhf.models.export import export
from rlhf.training.result import Result, Status
from rlhf.training.trainer import Trainer


def finish(trainer: Trainer, stop: Event | None) -> Result:
    step = trainer.progress.step
    status: Status = "completed"
    message = f"Trained {step} steps. The actor is healthy with no floor."
    if stop is None:
        trainer.save()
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


def suspend(trainer: Trainer, cause: str, exit_code: int) -> Result:
    trainer.save()
    step, folder = trainer.progress.step, trainer.recorder.path
    message = f"{cause} Step {trainer.saved_step} is saved in {folder}: go on with --resume."
    trainer.recorder.ending(
        {"status": "interrupted", "steps": step, "exported_step": None, "message": message}
    )
    return Result(folder, "interrupted", step, None, message, trainer.recorder.events, None, exit_code)


def _final_check(trainer: Trainer) -> Event | None:
    verdict, step = trainer.verdict(), trainer.progress.step
    # After trouble, a state that is merely short of an alarm is not trusted.
    problems = verdict.findings or (verdict.doubts if trainer.monitor.policy.ever_tightened else [])
    events = [Event(step, problem.kind, "warn", problem.message) for problem in problems]
    if not trainer.learners["actor"].updates and not events:
        kind = trainer.recorder.events[-1].kind if trainer.recorder.events else "non_finite"
        events = [Event(step, kind, "warn", "Every update was skipped or undone: events.jsonl says why.")]
    if events and trainer.config.guards.enabled:
        events.append(Event(step, events[0].kind, "stop", f"The final check failed. {events[0].message}"))
    trainer.recorder.decisions(events)
    return (events[-1] if trainer.config.guards.enabled else events[0]) if events else None


def _export(trainer: Trainer) -> None:
    parts, folder = trainer.parts, trainer.recorder.path
    vocabulary, ranks = parts.vocabulary, parts.engine.ranks
    ranks.on_main(lambda: trainer.recorder.folder.remove("actor_best"))  # from before a resume
    for name, model in trainer.learners.items():
        export(model, vocabulary, folder / name, ranks)
    if parts.config.actor.ema:
        export(trainer.learners["actor"], vocabulary, folder / "actor_ema", ranks, field="ema")


def _export_best(trainer: Trainer, exported: int, reward: float | None) -> None:
    best, best_reward = trainer.progress.best_step, trainer.progress.best_reward
    if (
        best is None
        or best_reward is None
        or best == exported
        or (reward is not None and reward >= best_reward)
    ):
        return
    if trainer.checkpoints.is_whole(best):
        trainer.restore_models(best)
        parts = trainer.parts
        export(
            trainer.learners["actor"],
            parts.vocabulary,
            trainer.recorder.path / "actor_best",
            parts.engine.ranks,
        )
