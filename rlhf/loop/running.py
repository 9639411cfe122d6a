"""Takes a run to its end, or saves it where it has to be left."""

import signal
from contextlib import closing

from rlhf.core.errors import RewardError
from rlhf.loop.ending import finish
from rlhf.loop.result import Result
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
        return finish(trainer.supervisor, stop)


def _suspend(trainer: Trainer, cause: str, exit_code: int) -> Result:
    trainer.timeline.save()
    step, folder = trainer.progress.step, trainer.recorder.path
    message = f"{cause} Step {trainer.timeline.saved_step} is saved in {folder}: go on with --resume."
    trainer.recorder.ending(
        {"status": "interrupted", "steps": step, "exported_step": None, "message": message}
    )
    return Result(folder, "interrupted", step, None, message, trainer.recorder.events, None, exit_code)
