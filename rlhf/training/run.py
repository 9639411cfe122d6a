"""A whole run, from a config to a result."""

import gc
import signal
import threading
import time
from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path

from rlhf.config import Config
from rlhf.config.paths import anchored
from rlhf.engine.start import start_engine
from rlhf.errors import RewardError
from rlhf.runs.folder import choose_folder
from rlhf.training.assembly import assemble
from rlhf.training.ending import finish, suspend
from rlhf.training.observer import Observer
from rlhf.training.result import Result

_SECONDS_TO_INSIST = 3


def train(config: Config, *, resume: bool = False) -> Result:
    """Train an actor, and return where it is and how the run ended.

    Raises InputError for anything that the user has to fix. Progress goes to the `rlhf` logger.
    """
    result = observed_run(config, resume, Observer())
    gc.collect()  # hooks tie the models into cycles, and the caller's next run needs their memory
    return result


def observed_run(config: Config, resume: bool, observer: Observer) -> Result:
    engine, notes = start_engine(config)
    for note in notes:
        observer.note(note)
    ranks = engine.ranks
    folder = ranks.on_main(lambda: choose_folder(config.output_dir, resume))
    config = anchored(config, [Path.cwd()]).model_copy(update={"output_dir": str(folder.absolute())})
    if config.generation.top_k == 1:
        observer.note("generation.top_k 1 leaves the actor no choice, so it cannot learn.")
    trainer = assemble(config, engine, observer, folder, resume)
    with closing(trainer.recorder), _catching_signals() as caught:
        observer.started(folder, trainer.progress.step, trainer.total_steps)
        try:
            stop = trainer.run(interrupted=lambda: any(ranks.gather(bool(caught))))
        except RewardError as error:
            raise RewardError(suspend(trainer, str(error), exit_code=2).message) from error
        if stop is None and not trainer.is_done:
            number = max(ranks.gather(max(caught, default=0)))
            return suspend(trainer, f"Interrupted by {signal.Signals(number).name}.", 128 + number)
        return finish(trainer, stop)


@contextmanager
def _catching_signals() -> Iterator[list[int]]:
    """SIGINT and SIGTERM end the run after its current step. A launcher may send each more than once."""
    caught: list[int] = []
    first_at = 0.0

    def note(number: int, frame: object) -> None:
        nonlocal first_at
        first_at = first_at or time.monotonic()
        if number == signal.SIGINT and time.monotonic() - first_at > _SECONDS_TO_INSIST:
            raise KeyboardInterrupt  # the step may be hanging
        caught.append(number)

    wanted = (signal.SIGINT, signal.SIGTERM) if threading.current_thread() is threading.main_thread() else ()
    before = {number: signal.signal(number, note) for number in wanted}
    try:
        yield caught
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)
