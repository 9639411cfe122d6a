"""The loop: prompts, rollout, score, update, measure, guards, record."""

import math
import random
from collections.abc import Callable
from dataclasses import asdict, dataclass, field, replace
from typing import Any

import numpy as np
import torch

from rlhf.data.order import PromptOrder
from rlhf.engine.optimizer import LossScale
from rlhf.errors import RewardError
from rlhf.guards.findings import Event
from rlhf.guards.health import Figure, Health
from rlhf.guards.monitor import Monitor, StepNumbers
from rlhf.guards.verdict import Verdict
from rlhf.ppo.advantages import Whitener
from rlhf.ppo.kl import KLController
from rlhf.ppo.schedule import learning_rate_factor
from rlhf.rewards.total import Scores
from rlhf.runs.checkpoints import Checkpoints
from rlhf.training.baseline import Baseline
from rlhf.training.evaluation import Evaluator
from rlhf.training.parts import Parts
from rlhf.training.probe import Probe
from rlhf.training.recorder import Recorder, measure
from rlhf.training.rollouts import Rollout, Stream, roll_out, score
from rlhf.training.update import Outcome, Pace, Updater


@dataclass
class Progress:
    """The step and the prompts go only forward: a rollback restores the models and carries on."""

    step: int = 0
    applied_steps: int = 0
    weights_step: int = 0
    """The step that gave the models their present weights."""
    position: int = 0
    """In the stream of prompts."""
    healthy_steps: list[int] = field(default_factory=list)
    """The checkpoints that a probe has verified, oldest first."""
    best_step: int | None = None
    best_reward: float | None = None


class Trainer:
    def __init__(
        self,
        parts: Parts,
        updater: Updater,
        probe: Probe,
        baseline: Baseline,
        recorder: Recorder,
        checkpoints: Checkpoints,
        origin: dict[str, Any],
    ) -> None:
        config = self.config = parts.config
        self.parts, self.updater, self.probe, self.baseline, self.recorder = (
            parts,
            updater,
            probe,
            baseline,
            recorder,
        )
        self.learners = {"actor": updater.actor, "critic": updater.critic}
        self.checkpoints = checkpoints
        self.monitor = Monitor(config, Health.of(baseline.answers), baseline.floor)
        self.evaluator = Evaluator(parts, config.eval.answers)
        self.kl = KLController(config.kl.coefficient, config.kl.target)
        self.progress = Progress()
        self.total_steps = total_steps(parts)
        self._order = PromptOrder(parts.prompts.train, config.seed)
        self._origin = origin
        self._verdict: Verdict | None = None
        self._evaluation: dict[str, Any] | None = None
        self.saved_step: int | None = None

    def run(self, interrupted: Callable[[], bool]) -> Event | None:
        """Train until done or interrupted. If a guard stops the run, returns its event."""
        while not self.is_done and not interrupted():
            rollout = self.roll_out()
            scores = self.score(rollout)
            signals = self.baseline.calibrated(scores.total, self.config)
            pace = self.advance()
            outcome = self.update(rollout, signals, pace)
            row = measure(rollout, scores, outcome, pace, self.config)
            events = self.guard(rollout, signals, outcome, row)
            self.recorder.step(row, rollout, scores)
            self.recorder.decisions(events)
            if events and events[-1].action == "stop":
                return events[-1]
            if self._checkpoint_due:
                self.save(verified=self._is_verified)
        return None

    @property
    def is_done(self) -> bool:
        stop_after = self.config.train.stop_after or math.inf
        return self.progress.step >= self.total_steps or self.progress.applied_steps >= stop_after

    def roll_out(self) -> Rollout:
        start = self.progress.position
        prompts = self._order.take(start, self.config.train.batch_size)
        return roll_out(
            self.parts, self.parts.actor, prompts, self.updater.distribution, Stream.TRAINING, start
        )

    def score(self, rollout: Rollout) -> Scores:
        if rollout.fault:
            return Scores([math.nan] * len(rollout.texts), {})
        seed_user_code(self.config.seed, self.progress.step + 1, self.parts.engine.ranks.rank)
        return score(self.parts, rollout)

    def advance(self) -> Pace:
        self.progress.step += 1
        self.progress.position += self.config.train.batch_size
        self._verdict = self._evaluation = None
        train, policy, step = self.config.train, self.monitor.policy, self.progress.step
        factor = learning_rate_factor(train.schedule, step, train.warmup_steps, self.total_steps)
        return Pace(step, self.kl.coefficient(policy.kl_scale), factor * policy.learning_rate_scale)

    def update(self, rollout: Rollout, signals: list[float], pace: Pace) -> Outcome:
        signals = self.baseline.with_penalties(signals, rollout.stats, self.config, self.monitor.policy)
        outcome = self.updater.update(rollout, signals, pace)
        if outcome.updates:
            self.progress.applied_steps += 1
            self.progress.weights_step = pace.step
            self.kl.observe(Figure.of([answer.kl for answer in rollout.stats]).mean)
        return outcome

    def guard(
        self, rollout: Rollout, signals: list[float], outcome: Outcome, row: dict[str, Any]
    ) -> list[Event]:
        """Carries out the guards' decisions, and adds what they measured to `row`."""
        step, healthy = self.progress.step, self.progress.healthy_steps
        finite = [signal for signal in signals if math.isfinite(signal)]
        critic = row["critic_loss"], row["critic_grad_norm"]
        numbers = StepNumbers(
            rollout.stats, finite, *critic, outcome.fault, outcome.overflow, row["kl_coefficient"]
        )
        due = self._checkpoint_due or step % self.config.guards.probe_every == 0
        events, verdict = self.monitor.review(
            step, numbers, self.verdict, due, healthy[-1] if healthy else None
        )
        row["tightness"] = self.monitor.policy.tightness
        if verdict and verdict.health:
            row |= {f"probe/{name}": value for name, value in verdict.health.summary().items()}
            row["probe/healthy"] = not verdict.findings
        if events and events[-1].action == "rollback":
            events[-1:] = self._carry_out_rollback(events[-1])
        elif self._evaluation_due and verdict and (evaluation := self.evaluation()):
            row |= {"eval/reward": evaluation["actor"]["reward"]}
            row |= {f"eval/{name}": evaluation[name] for name in ("gain", "win_rate", "kl")}
            self._note_best(row["eval/reward"], verdict)
        return events

    def verdict(self) -> Verdict:
        self._verdict = self._verdict or self.probe.verdict(self.progress.step, self.learners)
        return self._verdict

    def evaluation(self) -> dict[str, Any] | None:
        """None if the reward is down: that ends the run at its next step, with a checkpoint."""
        if self._evaluation is None and self.config.eval.answers:
            try:
                self._evaluation = self.evaluator.evaluate()[0]
            except RewardError as error:
                self.recorder.observer.note(f"Evaluation skipped. {error}")
                return None
        return self._evaluation

    def roll_back(self) -> int | None:
        """Restore the newest verified checkpoint that is whole, and return its step."""
        healthy = self.progress.healthy_steps
        while healthy and not self.checkpoints.is_whole(healthy[-1]):
            healthy.pop()
        if not healthy:
            return None
        self.restore_models(healthy[-1])
        return healthy[-1]

    def restore_models(self, step: int) -> None:
        self.checkpoints.load(step, self.learners)
        state = self.checkpoints.state(step)
        self.progress.weights_step = state["progress"]["weights_step"]
        self.kl.factor = state["kl_factor"]
        self.updater.whitener = Whitener(**state["whitener"])
        self._verdict = self._evaluation = None

    def resume(self, step: int, state: dict[str, Any]) -> None:
        self.restore_models(step)
        self.progress = Progress(**state["progress"])
        self.total_steps = total_steps(self.parts, step, self.progress.position)
        self.monitor.load_state_dict(state["guards"])
        if self.parts.engine.loss_scale.enabled == state["loss_scale"]["enabled"]:
            self.parts.engine.loss_scale = LossScale(**state["loss_scale"])
        self.saved_step = step

    def save(self, verified: bool = False) -> None:
        progress = self.progress
        if self.saved_step == progress.step or any(model.broken_weight() for model in self.learners.values()):
            return
        if verified:
            progress.healthy_steps = [*progress.healthy_steps[-self.config.checkpoint.keep :], progress.step]
        state = {
            "origin": self._origin,
            "progress": asdict(progress),
            "baseline": self.baseline.state_dict(),
            "guards": self.monitor.state_dict(),
            "kl_factor": self.kl.factor,
            "whitener": asdict(self.updater.whitener),
            "loss_scale": asdict(self.parts.engine.loss_scale),
            "log_sizes": self.recorder.log_sizes(),
        }
        self.checkpoints.save(progress.step, self.learners, state)
        self.saved_step = progress.step
        protected = [*progress.healthy_steps[-1:], progress.best_step]
        self.checkpoints.prune(progress.step, self.config.checkpoint.keep, protected)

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
    def _is_verified(self) -> bool:
        return self._verdict is not None and self._verdict.verified and self.monitor.critic_is_sane

    @property
    def _evaluation_due(self) -> bool:
        settings = self.config.eval
        return bool(settings.every and settings.answers) and self.progress.step % settings.every == 0

    @property
    def _checkpoint_due(self) -> bool:
        return self.progress.step % self.config.checkpoint.every == 0 or self._evaluation_due

    def _note_best(self, reward: float, verdict: Verdict) -> None:
        best = self.progress.best_reward
        if verdict.verified and math.isfinite(reward) and (best is None or reward > best):
            self.progress.best_step, self.progress.best_reward = self.progress.step, reward


def total_steps(parts: Parts, step: int = 0, position: int = 0) -> int:
    """Passes over the data are counted in prompts, since a resumed run may have another batch size."""
    train = parts.config.train
    if train.data_passes is None:
        return train.steps
    return step + math.ceil((train.data_passes * len(parts.prompts.train) - position) / train.batch_size)


def seed_user_code(seed: int, step: int, rank: int) -> None:
    """A reward function that draws random numbers then draws the same ones after a resume."""
    value = int(np.random.SeedSequence((seed, Stream.REWARD, step, rank)).generate_state(1)[0])
    random.seed(value)
    np.random.seed(value)
    torch.manual_seed(value)
