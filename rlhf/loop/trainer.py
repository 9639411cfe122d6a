"""The loop: step, guard, record, checkpoint."""

import math
from collections.abc import Callable
from typing import Any

from rlhf.core.errors import InputError
from rlhf.core.findings import Event
from rlhf.loop.recorder import Recorder
from rlhf.loop.schedule import learning_rate_factor, total_steps
from rlhf.loop.supervisor import Supervisor
from rlhf.loop.task import Step, StepPlan, Task
from rlhf.runs.checkpoints import Checkpoints


class Trainer:
    def __init__(self, task: Task, checkpoints: Checkpoints, recorder: Recorder) -> None:
        self.task, self.config, self.recorder = task, task.config, recorder
        self.supervisor = Supervisor(task, checkpoints, recorder)
        self.timeline, self.progress = self.supervisor.timeline, self.supervisor.progress
        self._stop: Event | None = None

    def start(self, checkpoint: tuple[int, dict[str, Any]] | None) -> None:
        progress, stored = self.progress, checkpoint[1] if checkpoint else None
        warnings = self.task.begin(stored)
        if checkpoint:
            self.timeline.resume(*checkpoint)
        self.total_steps = total_steps(
            self.config.train, self.task.examples, progress.step, progress.position
        )
        if checkpoint:
            self._announce_no_steps()
        self.recorder.open(
            progress.step, stored["log_sizes"] if stored else {}, self.task.reference_figures()
        )
        if not checkpoint:
            self._record(self.supervisor.review_start(warnings))
            if not self._stop:  # or a resume would go past the refusal
                self.timeline.save(self.supervisor.is_sound)

    def run(self, interrupted: Callable[[], bool]) -> Event | None:
        """Train until done or interrupted. If a guard stops the run, returns its event."""
        while not (self._stop or self.is_done or interrupted()):
            step = self._take_step()
            if self.progress.step == 1:  # a folder with a logged step and no checkpoint cannot be resumed
                self.timeline.checkpoints.wait()
            self.timeline.checkpoints.publish_if_synced()
            events = self.supervisor.review(step)
            self.recorder.step(step.row, step.samples)
            self._record(events)
            if self.supervisor.is_save_step and not self._stop and self.timeline.can_afford_saving():
                self.timeline.save(self.supervisor.is_sound)
        return self._stop

    @property
    def is_done(self) -> bool:
        stop_after = self.config.train.stop_after or math.inf
        return self.progress.step >= self.total_steps or self.progress.applied_steps >= stop_after

    def _announce_no_steps(self) -> None:
        step, train = self.progress.step, self.config.train
        if train.data_passes is None and step > train.steps:
            raise InputError(
                f"Cannot resume: the run is at step {step}, past train.steps, {train.steps}. Set it higher "
                f"to go on, or to {step} to end here. For earlier weights, use `rlhf export --step`."
            )
        if self.is_done:
            key = "stop_after" if step < self.total_steps else "data_passes" if train.data_passes else "steps"
            self.recorder.observer.note(f"No step is left after step {step}: raise train.{key} to go on.")

    def _take_step(self) -> Step:
        progress, train, guards = self.progress, self.config.train, self.supervisor.state
        number = progress.step + 1
        factor = learning_rate_factor(train.schedule, number, train.warmup_steps, self.total_steps)
        factor, is_last = factor * guards.learning_rate_scale, number >= self.total_steps
        step = self.task.step(StepPlan(number, progress.position, factor, guards.tightness, is_last))
        progress.step, progress.position = number, progress.position + train.batch_size
        if step.row["applied"]:
            progress.applied_steps, progress.weights_step = progress.applied_steps + 1, number
        return step

    def _record(self, events: list[Event]) -> None:
        self.recorder.decisions(events)
        self._stop = next((event for event in events if event.action == "stop"), None)
