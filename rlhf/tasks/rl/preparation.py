"""From settings to an RL task that is ready to begin."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

from rlhf.config import Config
from rlhf.config.defaults import default_rate, fill_in
from rlhf.engine.base import Engine
from rlhf.tasks.inputs import read_inputs, require_disk
from rlhf.tasks.planning import warn_unless_it_fits
from rlhf.tasks.rl import origin
from rlhf.tasks.rl.task import RLTask


def prepare_rl(
    config: Config, engine: Engine, folder: Path, stored: dict[str, Any], note: Callable[[str], None]
) -> RLTask:
    if config.generation.top_k == 1:
        note("generation.top_k 1 leaves the actor no choice, so it cannot learn.")
    # A program may have changed the algorithm since it made the config.
    config, defaults = config.model_copy(), config.defaults | default_rate(8 * engine.dtype.itemsize)
    fill_in(config, defaults)
    config = origin.with_stored_defaults(config, stored)
    origin.refuse_changes(stored, origin.of_settings(config))
    inputs = engine.ranks.together(lambda: read_inputs(config, note))
    engine.ranks.on_main(lambda: require_disk(inputs, folder))
    engine.ranks.on_main(lambda: warn_unless_it_fits(inputs, engine, note))
    task = RLTask(inputs, engine, note)
    task.origin |= origin.of_defaults(defaults, stored)
    return task
