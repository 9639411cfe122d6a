"""Watches each step's numbers, calls for a floor-free probe when they look wrong, and asks the policy."""

import math
from collections.abc import Callable
from dataclasses import asdict, replace
from typing import Any

from rlhf.config import Config
from rlhf.core.findings import ADVICE, Event, Finding, Kind
from rlhf.guards import detectors, registry
from rlhf.guards.health import AnswerStats, Figure, Health
from rlhf.guards.history import History, StepNumbers
from rlhf.guards.loss_watch import TRAINING_SPIKE_FACTOR, LossWatch
from rlhf.guards.policy import Policy, SupervisedPolicy
from rlhf.guards.step_detectors import CRITIC_LOSS_LIMIT
from rlhf.guards.trends import Trends
from rlhf.guards.verdict import Verdict

_STEPS_TO_NEXT_PROBE = {1: 5, 2: 10}  # by strikes: after a warning, and after tightening
_STEPS_AFTER_FALSE_ALARM = (5, 10, 20, 40)
_STEPS_BETWEEN_WARNINGS = 50
_STEPS_BETWEEN_GLANCES = 6
_STEPS_OF_FLICKER = 150


def unfit_from_the_start(config: Config, verdict: Verdict) -> list[Finding]:
    """The judge's findings before step 1, for which no reward is to blame."""
    cause = (
        f"No step has been taken yet: the starting model '{config.actor.model}' answers like this. Check "
        "actor.model and reference.model, and that the prompts are in the format it was fine-tuned on."
    )
    if config.task != "rl":
        cause = "No step has been taken yet, so the starting model is at fault. Check it, and train.dtype."
    return [replace(f, message=f.message.removesuffix(ADVICE[f.kind]) + cause) for f in verdict.findings]


class Monitor:
    def __init__(self, config: Config) -> None:
        self._enabled = config.guards.enabled
        self._kl_target, self._goal, self._warn_only = config.kl.target, config.goal, config.guards.warn_only
        self._history, self._trends = History(), Trends()
        if config.task == "rl":
            self._losses, self.policy = LossWatch("critic's loss"), Policy(config.guards.max_rollbacks)
        else:
            self._losses = LossWatch(spike_factor=TRAINING_SPIKE_FACTOR)
            self.policy = SupervisedPolicy(config.guards.max_rollbacks)

    def review(
        self,
        step: int,
        numbers: StepNumbers,
        probe: Callable[[], Verdict],
        due: bool,
        was_healthy: bool,
        still_spoiled: Callable[[], bool] = lambda: False,
    ) -> tuple[list[Event], Verdict | None]:
        """This step's decisions, and the verdict on the actor if one was reached. `due` demands one."""
        history = self._history
        history.add(numbers)
        events = self._skips(step, numbers)
        incurable, damage = self._detect(registry.STOP, step), self._detect(registry.ROLL_BACK, step)
        waived = [
            found
            for found in incurable + damage
            if found.kind in self._warn_only or (found in incurable and not self._enabled)
        ]
        incurable, damage = (
            [found for found in group if found not in waived] for group in (incurable, damage)
        )
        if incurable:
            return [*events, incurable[0].decided("stop")], None

        if self.policy.tightness:  # the guards themselves are now moving these figures
            self._trends = Trends()
        hints = self._detect(registry.PROBE_AND_WARN, step) + self._trends.observe(step, numbers.row)
        kl, seen_in_training = Figure(0.0), []
        if numbers.reference:
            recent = Health.of(history.answers)
            kl = recent.kl
            if math.isfinite(kl.mean) and not self.policy.strikes:
                self.policy.observe(kl.mean)
            seen_in_training = detectors.detect(recent, numbers.reference, step, self._kl_target, self._goal)
        suspect = any(found.kind not in self._warn_only for found in hints + seen_in_training)
        verdict = Verdict(damage[:1], urgent=True) if damage else None
        if not verdict and (due or self._wants_probe(step, kl, suspect, still_spoiled)):
            verdict, history.probed_kl = probe(), kl.mean
        if verdict and not self._is_waiting(step, verdict):
            events += self._act(step, verdict, suspect, was_healthy)
        if not any(event.action == "rollback" for event in events):
            lesser = (verdict.warnings if verdict else []) + self._lesser_findings(step, numbers)
            events += self.warn(waived + hints + lesser)
        return events, verdict

    def has_warned(self, *kinds: Kind) -> bool:
        return any(kind in self._history.warned for kind in kinds)

    @property
    def critic_is_sane(self) -> bool:
        return all(loss < CRITIC_LOSS_LIMIT for loss in self._history.critic_losses[-1:])

    def state_dict(self) -> dict[str, Any]:
        return {
            "memory": asdict(self._history),
            "policy": asdict(self.policy),
            "trends": self._trends.state_dict(),
            "losses": self._losses.state_dict(),
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        answers = [AnswerStats(**answer) for answer in state["memory"]["answers"]]
        ranked = [(score, fault) for score, fault in state["memory"]["ranked"]]
        self._history = History(**{**state["memory"], "answers": answers, "ranked": ranked})
        self.policy = replace(self.policy, **{**state["policy"], "max_rollbacks": self.policy.max_rollbacks})
        self._trends.load_state_dict(state["trends"])
        self._losses.load_state_dict(state["losses"])

    def _wants_probe(self, step: int, kl: Figure, suspect: bool, still_spoiled: Callable[[], bool]) -> bool:
        history, strikes = self._history, self.policy.strikes
        # Degeneration takes a move from the reference, so probes follow the KL as well as the clock.
        before = history.probed_kl = kl.mean if history.probed_kl is None else history.probed_kl
        if (history.flickering or not strikes) and kl.mean - kl.error > max(before + 3, 1.5 * before):
            return True
        if step < history.next_probe or not (suspect or strikes):
            return False
        if history.flickering and not suspect and not self._has_waited(step) and still_spoiled():
            history.next_probe = step + _STEPS_BETWEEN_GLANCES
            return False
        return True

    def _is_waiting(self, step: int, verdict: Verdict) -> bool:
        """For the last action to take effect, or for greedy answers to come right.

        Those hang on single near ties, so they come and go while the sampled ones stay sound. Watching for
        a good state keeps more of the gain than acting at once would.
        """
        history = self._history
        if not self.policy.strikes or verdict.urgent or verdict.verified:
            return False
        if (
            history.flickering
            and (verdict.only_greedy or not verdict.findings)
            and not self._has_waited(step)
        ):
            history.next_probe = step + _STEPS_BETWEEN_GLANCES
            return True
        return bool(verdict.findings) and step < history.next_probe and not history.flickering

    def _has_waited(self, step: int) -> bool:
        return step >= self.policy.calm_since + _STEPS_OF_FLICKER

    def _detect(self, group: list[registry.Detector], step: int) -> list[Finding]:
        return [found for detector in group for found in detector(self._history, step)]

    def _skips(self, step: int, numbers: StepNumbers) -> list[Event]:
        if numbers.overflow:
            seen = f"fp16 overflow in {numbers.fault}: update skipped and the loss scale halved."
            return [Event(step, "precision", "skip", f"{seen} This is normal now and then.")]
        if numbers.fault:
            seen = f"Non-finite {numbers.fault}: the update is skipped"
            return [Event(step, "non_finite", "skip", detectors.finding("non_finite", step, seen).message)]
        if unscored := len(numbers.answers) - len(numbers.signals):
            seen = f"Non-finite reward for {unscored} of {len(numbers.answers)} answers"
            done = "They are left out, or ranked last if degenerate. Check the reward for a division by zero."
            return [Event(step, "non_finite", "skip", f"{seen}. {done}")]
        return []

    def _lesser_findings(self, step: int, numbers: StepNumbers) -> list[Finding]:
        found = self._detect(registry.WARN, step)
        if numbers.critic_loss is not None:
            found += self._losses.observe(step, numbers.critic_loss, numbers.row["critic_grad_norm"])
        elif not numbers.fault:
            found += self._losses.observe(step, numbers.row.get("loss"), numbers.row.get("grad_norm"))
        return found

    def _act(self, step: int, verdict: Verdict, suspect: bool, was_healthy: bool) -> list[Event]:
        history = self._history
        history.flickering = verdict.only_greedy and self._enabled
        if not verdict.findings or not self._enabled:
            if suspect:
                history.next_probe = step + _STEPS_AFTER_FALSE_ALARM[history.false_alarms]
                history.false_alarms = min(history.false_alarms + 1, len(_STEPS_AFTER_FALSE_ALARM) - 1)
            else:
                history.false_alarms = 0
            if verdict.verified:
                self.policy.relax(step)
            self.policy.strikes = 0
            return self.warn(verdict.findings)
        worst, *others = verdict.findings
        history.warned[worst.kind] = step
        events = self.warn(others)
        events += self.policy.escalate(worst, urgent=verdict.urgent, was_healthy=was_healthy)
        if events[-1].action == "rollback":
            self._history = History(warned=history.warned)
        else:
            history.next_probe = step + _STEPS_TO_NEXT_PROBE.get(self.policy.strikes, 0)
        return events

    def warn(self, findings: list[Finding]) -> list[Event]:
        events = []
        for found in findings:
            last = self._history.warned.get(found.kind)
            if last is None or found.step - last >= _STEPS_BETWEEN_WARNINGS:
                self._history.warned[found.kind] = found.step
                events.append(found.decided("warn"))
        return events
