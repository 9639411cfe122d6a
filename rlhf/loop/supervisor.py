"""After each step: gets a verdict if one is wanted, asks the policy, and carries out what it says."""

import math
from dataclasses import asdict
from typing import Any

from rlhf.core.errors import RewardError
from rlhf.core.findings import Event, Finding
from rlhf.guards.detectors import overoptimized, unfit_from_the_start
from rlhf.guards.limits import Verdict
from rlhf.guards.monitor import Monitor
from rlhf.guards.policy import GuardState, decide
from rlhf.loop.recorder import Recorder
from rlhf.loop.snapshots import Scored, Snapshots
from rlhf.loop.task import Evaluation, Step, Task
from rlhf.loop.timeline import Timeline
from rlhf.runs.checkpoints import Checkpoints

_SECOND_OPINION_EVERY = 20


class Supervisor:
    def __init__(self, task: Task, checkpoints: Checkpoints, recorder: Recorder) -> None:
        self.task, self.config, self.recorder = task, task.config, recorder
        self.lead = next(iter(task.learners))
        self.monitor, self.state = Monitor(task.config), GuardState()
        self.snapshots = Snapshots(task, checkpoints, recorder.path, recorder.observer.note, self.refusals)
        self.timeline = Timeline(task, checkpoints, recorder, self, self.snapshots)
        self.progress = self.timeline.progress
        self.is_sound = False
        """The whole present state is one to come back to."""

    def review_start(self, warnings: list[Finding]) -> list[Event]:
        snapshots = self.snapshots
        verdict = snapshots.verdict(0, "probe")
        self.is_sound = not verdict.findings
        if self.is_sound:
            snapshots.latest = snapshots.start
            snapshots.best = Scored(snapshots.start, 0.0, 0.0) if self.config.eval.reward else None
        unfit = unfit_from_the_start(self.config, verdict.findings)
        # With the starting model as its reference, the KL penalty would only hold the actor there.
        hopeless = unfit[:1] if self.config.guards.enabled and self.config.reference.model is None else []
        return self.monitor.warn(verdict.warnings + unfit + warnings) + [f.decided("stop") for f in hopeless]

    def review(self, step: Step) -> list[Event]:
        """Carries out the guards' decisions, and adds what they measured to the step's row."""
        number, row = self.progress.step, step.row
        self.snapshots.present, self.is_sound = None, False
        seen = self.monitor.observe(number, step.numbers, self.state.tightness > 0)
        events, verdict = seen.skips, None
        if seen.found["stop"]:
            events.append(seen.found["stop"][0].decided("stop"))
        elif seen.found["rollback"]:
            verdict = Verdict("damaged", seen.found["rollback"][:1])
        elif self._is_probe_step(seen.wants_probe):
            verdict = self.snapshots.verdict(number, "probe")
            self.monitor.probed(number, verdict.condition in ("broken", "damaged"))
        if verdict:
            if verdict.reading:
                row |= {f"probe/{name}": value for name, value in verdict.reading["actor"].items()}
                row["probe/healthy"] = not verdict.findings
            events += self._respond(verdict, row)
        row["tightness"] = self.state.tightness
        if any(event.action in ("rollback", "stop") for event in events):
            return events
        return events + self.monitor.warn([*seen.found["probe"], *seen.found["warn"]])

    def evaluate(self, admission: Verdict | None = None) -> Evaluation | None:
        """None if the reward is down: that ends the run at its next step, with a checkpoint."""
        try:
            return self.task.evaluate(admission)
        except RewardError as error:
            self.recorder.observer.note(f"Evaluation skipped. {error}")
            return None

    def score(self, evaluation: Evaluation | None) -> float:
        """What the best snapshot is chosen by: the second opinion, if there is one."""
        if evaluation and self.config.eval.reward:
            return evaluation.second_gain.mean if evaluation.second_gain else -math.inf
        return evaluation.score if evaluation else -math.inf

    def weigh_second_opinion(self, evaluation: Evaluation | None) -> list[Event]:
        best, step = self.snapshots.best, self.progress.step
        if not (self.config.eval.reward and evaluation):
            return []
        if evaluation.second_gain is None:
            cause = evaluation.second_error or "Fix it."
            seen = f"eval.reward gave no score, so over-optimisation goes unseen. {cause}"
            return self.monitor.warn([Finding("non_finite", step, seen)])
        if best is None or evaluation.gain is None:
            return []
        rise = evaluation.gain.mean - best.gain
        return self.monitor.warn(
            overoptimized(best.score, evaluation.second_gain, rise, best.snapshot.step, step)
        )

    def refusals(self, verdict: Verdict) -> list[Finding]:
        """An actor that the guards are holding back presses against the limits, so doubt refuses it too."""
        is_held_back = self.config.guards.enabled and self.state.is_holding_back
        return verdict.findings or (verdict.doubts if is_held_back else [])

    @property
    def may_roll_back(self) -> bool:
        return self.snapshots.latest is not None and self.state.rollbacks < self.config.guards.max_rollbacks

    @property
    def is_save_step(self) -> bool:
        return self.progress.step % self.config.checkpoint.every == 0 or self._is_evaluation_step

    def state_dict(self) -> dict[str, Any]:
        return self.monitor.state_dict() | {"policy": asdict(self.state)}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.monitor.load_state_dict(state)
        self.state = GuardState(**state["policy"])

    def _is_probe_step(self, is_wanted: bool) -> bool:
        step, config = self.progress.step, self.config
        every = min(config.guards.probe_every, _SECOND_OPINION_EVERY if config.eval.reward else math.inf)
        if self.is_save_step or step % every == 0:
            return True
        if self.state.stage != "calm" and not self.state.is_waiting(step):
            return True
        return is_wanted and self.state.stage in ("calm", "watching")

    def _respond(self, verdict: Verdict, row: dict[str, Any]) -> list[Event]:
        before, step, events = self.state, self.progress.step, list[Event]()
        worst = verdict.findings[0] if verdict.findings else None
        if self.config.guards.enabled or not worst:
            may_be_chance = worst is not None and worst.kind == "non_finite"
            self.state, response = decide(before, verdict.condition, step, self.may_roll_back, may_be_chance)
        else:
            response = "none"
        if worst and (response == "warn" or (response != "none" and before.stage == "calm")):
            events += self.monitor.warn([worst], always=True)
        events += self.monitor.warn(verdict.findings + verdict.warnings)
        if worst and self.state.learning_rate_scale < before.learning_rate_scale:
            events.append(worst.decided("tighten", self._tightening()))
        if worst and response == "stop":
            return [*events, worst.decided("stop", self._why_no_rollback())]
        if worst and response == "rollback":
            events.append(self._roll_back(worst, verdict.condition == "damaged"))
        if response == "snapshot":
            self.snapshots.mark_as_sound(self.progress.weights_step)
            self.is_sound = self.monitor.critic_is_sane
        # After trouble the reward may fall, so the best state has to be known among more of them.
        is_troubled = self.state.is_holding_back and response in ("snapshot", "rollback")
        if verdict.condition != "damaged" and (
            self._is_evaluation_step or self.config.eval.reward or is_troubled
        ):
            events += self._evaluate_and_keep_best(row)
        return events

    def _evaluate_and_keep_best(self, row: dict[str, Any]) -> list[Event]:
        if (evaluation := self.evaluate()) is None:
            return []
        row |= {f"eval/{name}": value for name, value in evaluation.row.items()}
        events, snapshots = self.weigh_second_opinion(evaluation), self.snapshots
        if snapshots.latest and snapshots.latest is snapshots.present:
            gain = evaluation.gain.mean if evaluation.gain else 0.0
            snapshots.offer_as_best(Scored(snapshots.latest, self.score(evaluation), gain))
        return events

    def _roll_back(self, cause: Finding, is_damaged: bool) -> Event:
        """Broken answers need only the actor moved. Damage may be anywhere, so a checkpoint comes back."""
        snapshots, progress, others = self.snapshots, self.progress, ""
        assert snapshots.latest is not None
        if not is_damaged:
            snapshots.go_back(progress.step, progress.weights_step)
        elif (restored := snapshots.restore_checkpoint()) is None:
            return cause.decided("stop", "No healthy checkpoint is whole.")
        else:
            snapshots.place(snapshots.latest)
            if restored < snapshots.latest.step:
                others = f" The rest of the state is from the checkpoint of step {restored}."
        progress.weights_step = snapshots.latest.step
        self.monitor.start_again()
        return cause.decided("rollback", f"Back to the {snapshots.latest}.{others}")

    def _tightening(self) -> str:
        tightness, rates = self.state.tightness, f"×{self.state.learning_rate_scale:.2g}"
        if self.config.task != "rl":
            return f"Now the learning rate {rates}."
        marked = f"degenerate answers marked down ×{1 + tightness}"
        return f"Now KL penalty ×{2**tightness}, learning rates {rates}, {marked}."

    def _why_no_rollback(self) -> str:
        if self.snapshots.latest is None:
            return "The actor was not healthy at the start either: check actor.model and reference.model."
        return f"Stopping after {self.state.rollbacks} rollbacks."

    @property
    def _is_evaluation_step(self) -> bool:
        settings = self.config.eval
        return bool(settings.every and settings.answers) and self.progress.step % settings.every == 0
