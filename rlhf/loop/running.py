"""Takes a run to its end, or saves it where it has to be left."""

import signal
from collections.abc import Iterator
from contextlib import closing, contextmanager, nullcontext
from pathlib import Path

from rlhf.core import signals
from rlhf.core.errors import Outage
from rlhf.engine.ranks import Ranks
from rlhf.engine.relay import relaying
from rlhf.engine.watch import naming_the_lost, trouble, watching
from rlhf.loop.ending import finish
from rlhf.loop.result import Result
from rlhf.loop.trainer import Trainer
from rlhf.runs.pulse import pulsing


@contextmanager
def minding_ranks(folder: Path, ranks: Ranks, limit: float) -> Iterator[None]:
    """A rank that is lost within this block is named, on the terminal and in the folder. Collective."""
    pulse = pulsing(folder, limit, trouble) if ranks.is_main and ranks.size > 1 else nullcontext()
    with pulse, watching(ranks, limit):
        yield


def run_to_the_end(trainer: Trainer) -> Result:
    recorder, ranks = trainer.recorder, trainer.task.engine.ranks
    observer, stop, outage = recorder.observer, None, None
    with (
        closing(trainer.task),
        closing(recorder),
        closing(trainer.timeline.checkpoints),
        signals.catching_signals() as numbers,
        relaying(numbers, ranks),
        naming_the_lost(),  # before anything is closed, since the launcher will not wait
    ):
        recorder.started(trainer.progress.step, trainer.total_steps)
        try:
            stop = trainer.run(lambda: any(ranks.gather(bool(signals.caught) or observer.has_seen_enough)))
        except Outage as error:
            outage = error
        if any(ranks.gather(observer.failure is not None)):
            suspended = _suspend(trainer, "A callback failed.", exit_code=1)
            observer.note(suspended.message)
            raise observer.failure or RuntimeError(suspended.message)
        if stop is None and not trainer.is_done:
            if number := _signal_caught(ranks):
                cause = f"Interrupted by {signal.Signals(number).name}. {outage or ''}"
                return _suspend(trainer, cause.strip(), 128 + number)
            if outage:
                raise type(outage)(_suspend(trainer, str(outage), exit_code=2).message) from outage
            observer.note(f"A callback ended the run after step {trainer.progress.step}.")
        observer.ending()
        result = finish(trainer.supervisor, stop)
        observer.late_signal = _signal_caught(ranks)
        return result


def _signal_caught(ranks: Ranks) -> int:
    """By any rank, or 0. Collective."""
    return max(ranks.gather(max(signals.caught.copy(), default=0)))


def _suspend(trainer: Trainer, cause: str, exit_code: int) -> Result:
    trainer.timeline.save()
    trainer.timeline.checkpoints.wait()
    step, folder = trainer.progress.step, trainer.recorder.path
    message = f"{cause} Step {trainer.timeline.saved_step} is saved in {folder}: go on with --resume."
    verdict = trainer.recorder.ending(
        {"status": "interrupted", "steps": step, "exported_step": None, "message": message}
    )
    return Result(
        folder, "interrupted", step, None, message, trainer.recorder.events, None, exit_code, verdict
    )
