"""Gets the guards their verdicts, carries out their decisions, and keeps the verified weights."""

import math
import zlib
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any

from rlhf.config import Config
from rlhf.core.errors import RewardError
from rlhf.core.findings import Event, Finding
from rlhf.guards.detectors import overoptimized
from rlhf.guards.health import Figure
from rlhf.guards.monitor import Monitor, unfit_from_the_start
from rlhf.guards.verdict import Verdict
from rlhf.loop.keeper import Keeper, Kept
from rlhf.loop.recorder import Recorder
from rlhf.loop.task import Evaluation, Step, Task
from rlhf.loop.timeline import Timeline
from rlhf.runs.checkpoints import Checkpoints

_PARTS_OF_THE_WAY_BACK = 4
_SECOND_OPINION_EVERY = 20


def _merit_by(config: Config) -> str:
    """Merits from before a resume stay comparable only while this stays the same."""
    settings = config.model_dump_json(include={"generation": True, "eval": {"answers", "reward"}})
    return str(zlib.crc32(settings.encode()))


class Supervisor:
    def __init__(self, task: Task, checkpoints: Checkpoints, recorder: Recorder) -> None:
        self.task, self.config, self.recorder = task, task.config, recorder
        self.monitor = Monitor(task.config)
        self.lead = next(iter(task.learners))
        self.keeper = Keeper(
            task.learners[self.lead], task.engine.ranks, _merit_by(task.config), recorder.path
        )
        self.timeline = Timeline(task, checkpoints, recorder, self.monitor, self.keeper)
        self.progress = self.timeline.progress
        self._verdict: Verdict | None = None
        self._evaluation: Evaluation | None = None

    def review_start(self, warnings: list[Finding]) -> list[Event]:
        verdict = self.verdict()
        if verdict.verified:
            self.keeper.keep(self.keeper.start, Figure(0.0) if self.config.eval.reward else None)
        unfit = unfit_from_the_start(self.config, verdict)
        # With the starting model as its reference, the KL penalty would only hold the actor there.
        hopeless = unfit[:1] if self.config.guards.enabled and self.config.reference.model is None else []
        return self.monitor.warn(unfit + warnings) + [found.decided("stop") for found in hopeless]

    @property
    def is_verified(self) -> bool:
        """The present state is one to come back to."""
        return self._verdict is not None and self._verdict.verified and self.monitor.critic_is_sane

    def verdict(self) -> Verdict:
        self._verdict = self._verdict or self.task.verdict(self.progress.step)
        return self._verdict

    def evaluation(self, admission: Verdict | None = None) -> Evaluation | None:
        """None if the reward is down: that ends the run at its next step, with a checkpoint."""
        try:
            self._evaluation = self._evaluation or self.task.evaluate(admission)
        except RewardError as error:
            self.recorder.observer.note(f"Evaluation skipped. {error}")
        return self._evaluation

    def admission(self, hasty: bool = False) -> Verdict:
        return self.task.verdict(self.progress.step, final=True, hasty=hasty)

    def merit(self, verdict: Verdict) -> Figure | None:
        """Of the present weights, which `verdict` is about: by the second opinion if there is one."""
        if self.config.eval.reward:
            evaluation = self.evaluation()
            return evaluation.second_gain if evaluation else None
        with suppress(RewardError):  # the next step reports it
            return self.task.mean_reward(verdict)
        return None

    def weigh_second_opinion(self) -> list[Event]:
        peak, step = self.keeper.peak, self.progress.step
        if not (self.config.eval.reward and (evaluation := self.evaluation())):
            return []
        if evaluation.second_gain is None:
            cause = evaluation.second_error or "Fix it."
            seen = f"eval.reward gave no score, so over-optimisation goes unseen. {cause}"
            return self.monitor.warn([Finding("non_finite", step, seen)])
        if peak is None or peak.merit is None or evaluation.gain is None:
            return []
        rise = evaluation.gain.mean - peak.gain
        return self.monitor.warn(overoptimized(peak.merit, evaluation.second_gain, rise, peak.step, step))

    def place(self, state: Kept) -> None:
        self.keeper.place(state)
        self.progress.weights_step, self._verdict, self._evaluation = state.step, None, None

    def review(self, step: Step, saving: bool) -> list[Event]:
        """Carries out the guards' decisions, and adds what they measured to the step's row."""
        progress, row = self.progress, step.row
        self._verdict = self._evaluation = None
        every = min(
            self.config.guards.probe_every, _SECOND_OPINION_EVERY if self.config.eval.reward else math.inf
        )
        due, latest = self.is_save_step or progress.step % every == 0, self.keeper.latest
        events, verdict = self.monitor.review(
            progress.step,
            step.numbers,
            self.verdict,
            due,
            latest is not None,
            lambda: self.task.glance(progress.step),
        )
        row["tightness"] = self.monitor.policy.tightness
        if verdict and verdict.reading:
            row |= {f"probe/{name}": value for name, value in verdict.reading["actor"].items()}
            row["probe/healthy"] = not verdict.findings
        if verdict and events and events[-1].action == "rollback":
            return [*events[:-1], self._roll_back(events[-1], verdict.urgent)]
        if verdict and not (events and events[-1].action == "stop"):
            if self._is_evaluation_step or self.config.eval.reward:
                events += self._evaluate(row, may_be_best=saving and verdict.verified)
            if verdict.verified:
                self._keep(self.keeper.copy(progress.weights_step), verdict)
        return events

    def _evaluate(self, row: dict[str, Any], may_be_best: bool) -> list[Event]:
        progress, evaluation = self.progress, self.evaluation()
        if evaluation is None:
            return []
        row |= {f"eval/{name}": value for name, value in evaluation.row.items()}
        best = -math.inf if progress.best_reward is None else progress.best_reward
        # With a second opinion, actor/ is the best: the trained reward would pick what that one refuses.
        if may_be_best and not self.config.eval.reward and evaluation.score > best:
            progress.best_step, progress.best_reward = progress.step, evaluation.score
        return self.weigh_second_opinion()

    def _keep(self, state: Kept, verdict: Verdict) -> None:
        if verdict.reading:
            self.monitor.policy.verified_kl = verdict.reading["actor"]["kl"]
        merit = self.merit(verdict)
        if merit and self.config.eval.reward and self._evaluation and self._evaluation.gain:
            self.keeper.keep(state, Figure(merit.mean), self._evaluation.gain.mean)
        else:
            self.keeper.keep(state, merit)

    def _roll_back(self, decision: Event, damaged: bool) -> Event:
        """Spoiled answers need only the actor moved. Damage may be anywhere, so a checkpoint comes back."""
        keeper, state, step = self.keeper, self.keeper.latest, self.progress.step
        assert state is not None
        found, others = None, ""
        if not damaged:
            present = keeper.copy(self.progress.weights_step)
            judge = partial(self.task.verdict, step, hasty=True)
            found = keeper.furthest(state, present, judge, _PARTS_OF_THE_WAY_BACK)
        elif (restored := self.timeline.roll_back()) is None:
            return replace(
                decision, action="stop", message=f"{decision.message} No healthy checkpoint is whole."
            )
        elif restored < state.step:
            others = f" The rest of the state is from the checkpoint of step {restored}."
        state = found[0] if found else state
        self.place(state)
        if found:
            self._keep(*found)
        return replace(decision, message=f"{decision.message} Back to the {state}.{others}")

    @property
    def _is_evaluation_step(self) -> bool:
        settings = self.config.eval
        return bool(settings.every and settings.answers) and self.progress.step % settings.every == 0

    @property
    def is_save_step(self) -> bool:
        return self.progress.step % self.config.checkpoint.every == 0 or self._is_evaluation_step
