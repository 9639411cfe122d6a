"""Where a run is, and the checkpoints that it can go back to."""

import time
from dataclasses import dataclass, field
from typing import Any

from rlhf.core.stateful import Stateful, StatefulFields
from rlhf.loop.keeper import Keeper
from rlhf.loop.recorder import Recorder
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
    healthy_steps: list[int] = field(default_factory=list)
    """The checkpoints that a probe has verified, oldest first."""
    best_step: int | None = None
    best_reward: float | None = None


class Timeline:
    def __init__(
        self, task: Task, checkpoints: Checkpoints, recorder: Recorder, guards: Stateful, keeper: Keeper
    ) -> None:
        self.progress, self.checkpoints = Progress(), checkpoints
        self.saved_step: int | None = None
        self._task, self._recorder, self._settings = task, recorder, task.config.checkpoint
        self._guards, self._keeper = guards, keeper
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

    def save(self, verified: bool = False) -> None:
        progress, learners, start = self.progress, self._task.learners, time.monotonic()
        if self.saved_step == progress.step or any(model.broken_weight() for model in learners.values()):
            return
        if verified:
            progress.healthy_steps = [*progress.healthy_steps[-self._settings.keep :], progress.step]
        origin = self._task.origin | {COMPUTE_TYPE: str(self._task.engine.dtype)}
        state = {"origin": origin, "log_sizes": self._recorder.log_sizes()}
        state |= {name: part.state_dict() for name, part in self._states.items()}
        state["kept"], kept_weights = self._keeper.stored(progress.weights_step)
        self.checkpoints.save(progress.step, learners, state, kept_weights)
        self.saved_step = progress.step
        protected = [*progress.healthy_steps[-1:], progress.best_step]
        self.checkpoints.prune(progress.step, self._settings.keep, protected)
        seconds = time.monotonic() - start
        self._seconds_saving += seconds
        self._seconds_a_save = seconds if progress.applied_steps else 3 * seconds  # no optimizer yet

    def resume(self, step: int, state: dict[str, Any]) -> None:
        self.checkpoints.load(step, self._task.learners)
        for name, part in self._states.items():
            part.load_state_dict(state[name])
        if state["kept"]["merit_by"] not in ("", self._keeper.merit_by):
            self.progress.best_step = self.progress.best_reward = None
        lead = next(iter(self._task.learners))
        self._keeper.restore(
            state["kept"], lambda held_in, field: self.checkpoints.tensors(held_in or step, lead, field)
        )
        self.saved_step = step

    def roll_back(self) -> int | None:
        """Restore the newest verified checkpoint that is whole, and return its step."""
        healthy = self.progress.healthy_steps
        while healthy and not self.checkpoints.is_whole(healthy[-1]):
            healthy.pop()
        if not healthy:
            return None
        self.restore(healthy[-1])
        return healthy[-1]

    def restore(self, step: int) -> None:
        self.checkpoints.load(step, self._task.learners)
        state = self.checkpoints.state(step)
        self.progress.weights_step = state["progress"]["weights_step"]
        for name in self._task.rewound:
            self._states[name].load_state_dict(state[name])
