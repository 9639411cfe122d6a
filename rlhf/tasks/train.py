"""A whole run of any task, from a config to a result."""

import gc
from pathlib import Path

from rlhf.config import Config
from rlhf.config.paths import anchored
from rlhf.engine.base import Engine
from rlhf.engine.start import start_engine
from rlhf.loop.observer import Observer
from rlhf.loop.recorder import Recorder
from rlhf.loop.result import Result
from rlhf.loop.running import run_to_the_end
from rlhf.loop.trainer import Trainer
from rlhf.runs.checkpoints import Checkpoints
from rlhf.runs.folder import choose_folder
from rlhf.tasks.rl import origin
from rlhf.tasks.rl.preparation import prepare_rl


def train(config: Config, *, resume: bool = False) -> Result:
    """Train an actor, and return where it is and how the run ended.

    Raises InputError for anything that the user has to fix. Progress goes to the `rlhf` logger.
    """
    return observed_run(config, resume, Observer())


def observed_run(config: Config, resume: bool, observer: Observer) -> Result:
    engine, notes = start_engine(config)
    for note in notes:
        observer.note(note)
    folder = engine.ranks.on_main(lambda: choose_folder(config.output_dir, resume))
    config = anchored(config, [Path.cwd()]).model_copy(update={"output_dir": str(folder.absolute())})
    try:
        return run_to_the_end(assemble(config, engine, observer, folder, resume))
    finally:
        gc.collect()  # hooks tie the models into cycles, and the caller's next run needs their memory


def assemble(config: Config, engine: Engine, observer: Observer, folder: Path, resume: bool) -> Trainer:
    """A trainer that is ready for its next step."""
    checkpoints = Checkpoints(folder, engine.ranks)
    step = checkpoints.newest_whole(observer.note) if resume else None
    checkpoint = None if step is None else (step, checkpoints.state(step))
    stored = checkpoint[1]["origin"] if checkpoint else {}
    if resume and not checkpoint:
        observer.note(f"{folder} has no checkpoint yet: starting from step 1.")
    task = prepare_rl(config, engine, folder, stored, observer.note)
    origin.refuse_changes(stored, task.origin)
    trainer = Trainer(task, checkpoints, Recorder(folder, task.config, engine.ranks, observer))
    trainer.start(checkpoint)
    return trainer
