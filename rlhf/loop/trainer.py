"""The loop: step, guard, record, checkpoint."""

import math
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from rlhf.core.errors import RewardError
from rlhf.core.findings import Event
from rlhf.guards.monitor import Monitor
from rlhf.guards.verdict import Verdict
from rlhf.loop.recorder import Recorder
from rlhf.loop.schedule import learning_rate_factor, total_steps
from rlhf.loop.task import Pace, Step, Task
from rlhf.loop.timeline import Timeline
from rlhf.runs.checkpoints import Checkpoints


class Trainer:
    def __init__(self, task: Task, checkpoints: Checkpoints, recorder: Recorder) -> None:
        self.task, self.config, self.recorder = task, task.config, recorder
        self.monitor = Monitor(task.config)
        self.timeline = Timeline(task, checkpoints, recorder, self.monitor)
        self.progress = self.timeline.progress
        self._verdict: Verdict | None = None
        self._evaluation: dict[str, Any] | None = None

    def start(self, checkpoint: tuple[int, dict[str, Any]] | None) -> None:
        progress = self.progress
        if checkpoint:
            self.timeline.resume(*checkpoint)
            self.recorder.open(progress.step, checkpoint[1]["log_sizes"], self.task.reference_figures())
        else:
            warnings = self.task.start()
            self.recorder.open(0, {}, self.task.reference_figures())
            self.recorder.decisions([found.decided("warn") for found in warnings])
            self.timeline.save(verified=self.verdict().verified)
        self.total_steps = total_steps(
            self.config.train, self.task.examples, progress.step, progress.position
        )

    def run(self, interrupted: Callable[[], bool]) -> Event | None:
        """Train until done or interrupted. If a guard stops the run, returns its event."""
        while not self.is_done and not interrupted():
            step = self._take_step()
            saving = self._is_save_step and self.timeline.can_afford_saving()
            events = self._guard(step, saving)
            self.recorder.step(step.row, step.samples)
            self.recorder.decisions(events)
            if events and events[-1].action == "stop":
                return events[-1]
            if saving:
                verified = self._verdict is not None and self._verdict.verified
                self.timeline.save(verified and self.monitor.critic_is_sane)
        return None

    @property
    def is_done(self) -> bool:
        stop_after = self.config.train.stop_after or math.inf
        return self.progress.step >= self.total_steps or self.progress.applied_steps >= stop_after

    def verdict(self) -> Verdict:
        self._verdict = self._verdict or self.task.verdict(self.progress.step)
        return self._verdict

    def evaluation(self) -> dict[str, Any] | None:
        """None if the reward is down: that ends the run at its next step, with a checkpoint."""
        try:
            self._evaluation = self._evaluation or self.task.evaluate()
        except RewardError as error:
            self.recorder.observer.note(f"Evaluation skipped. {error}")
        return self._evaluation

    def roll_back(self) -> int | None:
        self._verdict = self._evaluation = None
        return self.timeline.roll_back()

    def _take_step(self) -> Step:
        progress, train, policy = self.progress, self.config.train, self.monitor.policy
        number = progress.step + 1
        factor = learning_rate_factor(train.schedule, number, train.warmup_steps, self.total_steps)
        step = self.task.step(Pace(number, progress.position, factor * policy.learning_rate_scale, policy))
        self._verdict = self._evaluation = None
        progress.step, progress.position = number, progress.position + train.batch_size
        if step.row["applied"]:
            progress.applied_steps, progress.weights_step = progress.applied_steps + 1, number
        return step

    def _guard(self, step: Step, saving: bool) -> list[Event]:
        """Carries out the guards' decisions, and adds what they measured to the step's row."""
        progress, row = self.progress, step.row
        due = self._is_save_step or progress.step % self.config.guards.probe_every == 0
        healthy = progress.healthy_steps[-1] if progress.healthy_steps else None
        events, verdict = self.monitor.review(progress.step, step.numbers, self.verdict, due, healthy)
        row["tightness"] = self.monitor.policy.tightness
        if verdict and verdict.health:
            row |= {f"probe/{name}": value for name, value in verdict.health.summary().items()}
            row["probe/healthy"] = not verdict.findings
        if events and events[-1].action == "rollback":
            events[-1:] = self._carry_out_rollback(events[-1])
        elif self._is_evaluation_step and verdict and (evaluation := self.evaluation()):
            reward = row["eval/reward"] = evaluation["actor"]["reward"]
            row |= {f"eval/{name}": evaluation[name] for name in ("gain", "win_rate", "kl")}
            best = -math.inf if progress.best_reward is None else progress.best_reward
            if saving and verdict.verified and reward > best:
                progress.best_step, progress.best_reward = progress.step, reward
        return events

    def _carry_out_rollback(self, decision: Event) -> list[Event]:
        named, restored = self.progress.healthy_steps[-1], self.roll_back()
        if restored is None:
            return [
                decision,
                replace(decision, action="stop", message="Every healthy checkpoint is damaged."),
            ]
        if restored != named:
            instead = f"That checkpoint is damaged, so step {restored} was restored instead."
            return [replace(decision, message=f"{decision.message} {instead}")]
        return [decision]

    @property
    def _is_evaluation_step(self) -> bool:
        settings = self.config.eval
        return bool(settings.every and settings.answers) and self.progress.step % settings.every == 0

    @property
    def _is_save_step(self) -> bool:
        return self.progress.step % self.config.checkpoint.every == 0 or self._is_evaluation_step
