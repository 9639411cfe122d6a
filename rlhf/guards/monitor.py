"""Watches each step's numbers, calls for a floor-free probe when they look wrong, and asks the policy."""

from collections.abc import Callable
from dataclasses import asdict
from typing import Any

from rlhf.config import Config
from rlhf.core.findings import Event, Finding
from rlhf.guards import detectors, registry
from rlhf.guards.health import AnswerStats, Health
from rlhf.guards.history import History, StepNumbers
from rlhf.guards.loss_watch import LossWatch
from rlhf.guards.policy import Policy
from rlhf.guards.step_detectors import CRITIC_LOSS_LIMIT
from rlhf.guards.verdict import Verdict

_STEPS_TO_NEXT_PROBE = {1: 5, 2: 10}  # by strikes: after a warning, and after tightening
_STEPS_AFTER_FALSE_ALARM = (5, 10, 20, 40)
_STEPS_BETWEEN_WARNINGS = 50
_UNSCORED_STEPS_TO_STOP = 25


class Monitor:
    def __init__(self, config: Config) -> None:
        self._enabled = config.guards.enabled
        self._kl_target = config.kl.target
        self._history = History()
        self._losses = LossWatch("critic's loss")
        self.policy = Policy(config.guards.max_rollbacks)

    def review(
        self,
        step: int,
        numbers: StepNumbers,
        probe: Callable[[], Verdict],
        due: bool,
        healthy_step: int | None,
    ) -> tuple[list[Event], Verdict | None]:
        """This step's decisions, and the verdict on the actor if one was reached. `due` demands one."""
        history = self._history
        history.add(numbers)
        events = self._skips(step, numbers)
        if history.unscored_steps >= _UNSCORED_STEPS_TO_STOP and self._enabled:
            seen = f"The reward has not given one finite score in {history.unscored_steps} steps. Fix it."
            return [*events, Event(step, "non_finite", "stop", seen)], None

        leaning = self._detect(registry.PROBE_AND_WARN, step)
        recent = Health.of(history.answers)
        suspect = leaning or detectors.detect(recent, numbers.reference, step, self._kl_target)
        damage = self._detect(registry.ROLL_BACK, step)
        verdict = Verdict(damage[:1], urgent=True) if damage else None
        if verdict is None and (due or ((suspect or self.policy.strikes) and step >= history.next_probe)):
            verdict = probe()
            if verdict.findings and self.policy.strikes and step < history.next_probe and not verdict.urgent:
                return events, verdict  # the last action has not had its time yet
        if verdict is not None:
            events += self._act(step, verdict, bool(suspect), healthy_step)
        if not any(event.action == "rollback" for event in events):
            events += self._warn(leaning + self._lesser_findings(step, numbers))
        return events, verdict

    @property
    def critic_is_sane(self) -> bool:
        return all(loss < CRITIC_LOSS_LIMIT for loss in self._history.critic_losses[-1:])

    def state_dict(self) -> dict[str, Any]:
        return {
            "memory": asdict(self._history),
            "policy": asdict(self.policy),
            "losses": self._losses.state_dict(),
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        answers = [AnswerStats(**answer) for answer in state["memory"]["answers"]]
        self._history = History(**{**state["memory"], "answers": answers})
        self.policy = Policy(**{**state["policy"], "max_rollbacks": self.policy.max_rollbacks})
        self._losses.load_state_dict(state["losses"])

    def _detect(self, group: list[registry.Detector], step: int) -> list[Finding]:
        return [found for detector in group for found in detector(self._history, step)]

    def _skips(self, step: int, numbers: StepNumbers) -> list[Event]:
        if numbers.overflow:
            seen = f"fp16 overflow in {numbers.fault}: update skipped and the loss scale halved."
            return [Event(step, "precision", "skip", f"{seen} This is normal now and then.")]
        if numbers.fault:
            seen = f"Non-finite {numbers.fault}: update skipped for actor and critic"
            return [Event(step, "non_finite", "skip", detectors.finding("non_finite", step, seen).message)]
        if unscored := len(numbers.answers) - len(numbers.signals):
            seen = f"Non-finite reward for {unscored} of {len(numbers.answers)} answers, which are left out"
            return [Event(step, "non_finite", "skip", f"{seen}. Check the reward for a division by zero.")]
        return []

    def _lesser_findings(self, step: int, numbers: StepNumbers) -> list[Finding]:
        found = self._detect(registry.WARN, step)
        if numbers.critic_loss is not None:
            found += self._losses.observe(step, numbers.critic_loss, numbers.row["critic_grad_norm"])
        return found

    def _act(self, step: int, verdict: Verdict, suspect: bool, healthy_step: int | None) -> list[Event]:
        history = self._history
        if not verdict.findings or not self._enabled:
            if suspect:
                history.next_probe = step + _STEPS_AFTER_FALSE_ALARM[history.false_alarms]
                history.false_alarms = min(history.false_alarms + 1, len(_STEPS_AFTER_FALSE_ALARM) - 1)
            else:
                history.false_alarms = 0
            if verdict.verified:
                self.policy.relax(step)
            self.policy.strikes = 0
            return self._warn(verdict.findings)
        worst, *others = verdict.findings
        history.warned[worst.kind] = step
        events = self._warn(others)
        events += self.policy.escalate(worst, urgent=verdict.urgent, healthy_step=healthy_step)
        if events[-1].action == "rollback":
            self._history = History(warned=history.warned)
        else:
            history.next_probe = step + _STEPS_TO_NEXT_PROBE.get(self.policy.strikes, 0)
        return events

    def _warn(self, findings: list[Finding]) -> list[Event]:
        events = []
        for found in findings:
            last = self._history.warned.get(found.kind)
            if last is None or found.step - last >= _STEPS_BETWEEN_WARNINGS:
                self._history.warned[found.kind] = found.step
                events.append(found.decided("warn"))
        return events
