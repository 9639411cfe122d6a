"""Where a run is, and its checkpoints for a resume."""

import time
from dataclasses import dataclass
from typing import Any

from rlhf.core.stateful import Stateful, StatefulFields
from rlhf.loop.recorder import Recorder
from rlhf.loop.snapshots import Snapshots
from rlhf.loop.task import Task
from rlhf.runs.checkpoints import Checkpoints
from rlhf.runs.format import COMPUTE_TYPE

_CHEAP_SECONDS = 2.0
"""A checkpoint that takes less is never put off."""


@dataclass
class Progress(StatefulFields):
    """The step and the data go only forward: a rollback restores the models and carries on."""

    step: int = 0
    applied_steps: int = 0
    weights_step: int = 0
    """The step that gave the models their present weights."""
    position: int = 0


class Timeline:
    def __init__(
        self, task: Task, checkpoints: Checkpoints, recorder: Recorder, guards: Stateful, snapshots: Snapshots
    ) -> None:
        self.progress, self.checkpoints = Progress(), checkpoints
        self.saved_step: int | None = None
        self._task, self._recorder, self._settings = task, recorder, task.config.checkpoint
        self._guards, self._snapshots = guards, snapshots
        self._started, self._seconds_saving, self._seconds_a_save = time.monotonic(), 0.0, 0.0

    @property
    def _states(self) -> dict[str, Stateful]:
        task = self._task
        return {
            "progress": self.progress,
            "guards": self._guards,
            "loss_scale": task.engine.loss_scale,
            **task.states,
        }

    def can_afford_saving(self) -> bool:
        if self._settings.time_share is None:
            return True
        budget = self._settings.time_share * (time.monotonic() - self._started)
        cost = self._seconds_a_save
        return self._task.engine.ranks.gather(cost < _CHEAP_SECONDS or self._seconds_saving + cost <= budget)[
            0
        ]

    def save(self, is_sound: bool = False) -> None:
        progress, learners, start = self.progress, self._task.learners, time.monotonic()
        if self.saved_step == progress.step or any(model.broken_weight() for model in learners.values()):
            return
        snapshots = self._snapshots
        if is_sound:
            snapshots.sound_checkpoints = [
                *snapshots.sound_checkpoints[-self._settings.keep :],
                progress.step,
            ]
        origin = self._task.origin | {COMPUTE_TYPE: str(self._task.engine.dtype)}
        state = {"origin": origin, "log_sizes": self._recorder.log_sizes()}
        state |= {name: part.state_dict() for name, part in self._states.items()}
        state["snapshots"], earlier_weights = snapshots.stored()
        protected = [
            *snapshots.sound_checkpoints[-1:],
            snapshots.best.snapshot.step if snapshots.best else None,
        ]
        self.checkpoints.save(progress.step, learners, state, earlier_weights, self._settings.keep, protected)
        self.saved_step = progress.step
        seconds = time.monotonic() - start
        self._seconds_saving += seconds
        self._seconds_a_save = seconds if progress.applied_steps else 3 * seconds  # no optimizer yet

    def resume(self, step: int, state: dict[str, Any]) -> None:
        self.checkpoints.load(step, self._task.learners)
        for name, part in self._states.items():
            part.load_state_dict(state[name])
        self._snapshots.restore(step, state["snapshots"])
        self.saved_step = step
