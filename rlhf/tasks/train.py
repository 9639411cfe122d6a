"""A whole run of any task, from a config to a result."""

import gc
import signal
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path

from rlhf.config import Config
from rlhf.config.paths import anchored
from rlhf.config.yaml_file import relocation_of
from rlhf.engine.base import Engine
from rlhf.engine.cpu.heap import return_freed_memory
from rlhf.engine.ranks import Ranks
from rlhf.engine.start import start_engine
from rlhf.loop.observer import Observer
from rlhf.loop.recorder import Recorder
from rlhf.loop.result import Result
from rlhf.loop.running import minding_ranks, run_to_the_end
from rlhf.loop.task import Task
from rlhf.loop.trainer import Trainer
from rlhf.runs.checkpoints import Checkpoints
from rlhf.runs.folder import FROM_MEMORY, claiming, is_restart
from rlhf.runs.from_memory import with_paths, written_out
from rlhf.runs.shared_disk import require_shared
from rlhf.tasks.pipeline import run_first_stages
from rlhf.tasks.rl import origin
from rlhf.tasks.rl.preparation import prepare_rl
from rlhf.tasks.supervised.setting_up import prepare_supervised


def observed_run(config: Config, resume: bool, observer: Observer) -> Result:
    engine, notes = start_engine(config)
    for note in notes:
        observer.note(note)
    resume = resume or engine.ranks.on_main(partial(is_restart, config.output_dir))
    try:
        with claimed(config, resume, engine.ranks) as (config, folder):
            if config.task == "pipeline":
                run = partial(_run_stage, resume=resume, observer=observer)
                if isinstance(
                    reached := run_first_stages(config, folder, engine.ranks, observer, run), Result
                ):
                    return reached
                config, engine = reached, start_engine(reached)[0]
            return run_to_the_end(assemble(config, engine, observer, folder, resume))
    finally:
        engine.close()
        gc.collect()  # hooks tie the models into cycles, and the caller's next run needs their memory
        return_freed_memory()


def _run_stage(config: Config, resume: bool, observer: Observer) -> Result:
    """A signal that came too late to interrupt this stage still keeps the next from starting."""
    result = observed_run(config, resume, observer)
    if result.exit_code or not (number := observer.late_signal):
        return result
    message = f"{result.message} Then {signal.Signals(number).name} ended the pipeline: go on with --resume."
    return replace(result, status="interrupted", message=message, exit_code=128 + number)


@contextmanager
def claimed(config: Config, resume: bool, ranks: Ranks) -> Iterator[tuple[Config, Path]]:
    """The run's folder, locked, and its config with an absolute path for everything local or in memory."""
    with ExitStack() as held:
        folder = ranks.on_main(
            lambda: held.enter_context(claiming(config.output_dir, resume, config.learners))
        )
        held.enter_context(minding_ranks(folder, ranks, config.train.rank_timeout))
        paths = ranks.on_main(lambda: written_out(config, folder / FROM_MEMORY, resume))
        if paths:
            require_shared(folder, ranks, "the objects in the config are read from there", "give paths")
        config = anchored(with_paths(config, paths), [Path.cwd()])
        if resume:  # the config may be that of the run from which this folder was copied
            config = ranks.on_main(partial(relocation_of, folder)).applied_to(config)
        yield config.model_copy(update={"output_dir": str(folder.resolve())}), folder


def assemble(config: Config, engine: Engine, observer: Observer, folder: Path, resume: bool) -> Trainer:
    """A trainer that is ready for its next step."""
    checkpoints = Checkpoints(folder, engine.ranks)
    if (writers := len(checkpoints.shares.writers)) < engine.ranks.size:
        observer.note(
            f"Only {writers} of the {engine.ranks.size} ranks can write to {folder}, so checkpoints and "
            "snapshots go through those. On a disk that every node sees, each rank would write its own share."
        )
    step = checkpoints.newest_whole(observer.note) if resume else None
    checkpoint = None if step is None else (step, checkpoints.state(step))
    stored = checkpoint[1]["origin"] if checkpoint else {}
    if stored:
        stored = engine.ranks.on_main(lambda: relocation_of(folder).applied_to(stored))
        engine.ranks.together(partial(origin.require_models, config))
    if resume and not checkpoint:
        observer.note(f"{folder} has no checkpoint yet: starting from step 1.")
    origin.keep_compute_type(engine, config, stored, observer.note)
    prepare = prepare_rl if config.task == "rl" else prepare_supervised
    task: Task = prepare(config, engine, folder, stored, observer.note)
    changed_data = engine.ranks.on_main(lambda: origin.changed_data(folder, task.config)) if stored else ""
    origin.refuse_changes(stored, task.origin, changed_data)
    trainer = Trainer(task, checkpoints, Recorder(folder, task.config, engine.ranks, observer))
    with ExitStack() as on_failure:
        on_failure.callback(task.close)
        trainer.start(checkpoint)
        on_failure.pop_all()
    return trainer
