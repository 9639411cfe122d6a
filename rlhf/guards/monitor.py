"""Watches each step's numbers, calls for a floor-free probe when they look wrong, and asks the policy."""

from collections.abc import Callable
from dataclasses import asdict, dataclass, field
from typing import Any

from rlhf.config import Config
from rlhf.guards import detectors
from rlhf.guards.findings import Event, Finding
from rlhf.guards.health import AnswerStats, Health
from rlhf.guards.losses import LossWatch
from rlhf.guards.policy import Policy
from rlhf.guards.verdict import Verdict

_WINDOW_ANSWERS = 32
_STEPS_TO_NEXT_PROBE = {1: 5, 2: 10}  # by strikes: after a warning, and after tightening
_STEPS_AFTER_FALSE_ALARM = (5, 10, 20, 40)
_STEPS_BETWEEN_WARNINGS = 50
_SKIPS_TO_ROLL_BACK = 3
_UNSCORED_STEPS_TO_STOP = 25


@dataclass(frozen=True)
class StepNumbers:
    """One step over all ranks, so that every rank decides alike."""

    answers: list[AnswerStats]
    signals: list[float]
    """The calibrated scores that were finite."""
    critic_loss: float | None
    critic_grad_norm: float | None
    fault: str | None
    """Where a non-finite number first appeared, if one cost an update."""
    overflow: bool = False
    """The fault is fp16 overflow that a lower loss scale may still cure."""
    kl_coefficient: float = 0.0

    @property
    def return_scale(self) -> float:
        """What a critic's loss is to be compared with: the square of the returns it has to predict."""
        kl_cost = self.kl_coefficient * max(abs(answer.kl) for answer in self.answers)
        return max(1.0, max(map(abs, self.signals), default=0.0) / 3, kl_cost / 3) ** 2


@dataclass
class _Memory:
    answers: list[AnswerStats] = field(default_factory=list)
    signals: list[float] = field(default_factory=list)
    critic_losses: list[float] = field(default_factory=list)
    faults: list[bool] = field(default_factory=list)
    unscored_steps: int = 0
    next_probe: int = 0
    false_alarms: int = 0
    warned: dict[str, int] = field(default_factory=dict)


class Monitor:
    def __init__(self, config: Config, reference: Health, floor: int) -> None:
        """`reference` describes the reference's answers under the same floor as the actor's."""
        self._enabled = config.guards.enabled
        self._kl_target = config.kl.target
        self._reference = reference
        self._floor = floor
        self._memory = _Memory()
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
        self._remember(numbers)
        memory = self._memory
        events = self._skips(step, numbers)
        if memory.unscored_steps >= _UNSCORED_STEPS_TO_STOP and self._enabled:
            seen = f"The reward has not given one finite score in {memory.unscored_steps} steps. Fix it."
            return [*events, Event(step, "non_finite", "stop", seen)], None

        recent = Health.of(memory.answers)
        leaning = detectors.leaning_on_floor(recent, self._reference, self._floor, step)
        suspect = leaning or detectors.detect(recent, self._reference, step, self._kl_target)
        verdict = self._numeric_verdict(step, numbers)
        if verdict is None and (due or ((suspect or self.policy.strikes) and step >= memory.next_probe)):
            verdict = probe()
            if verdict.findings and self.policy.strikes and step < memory.next_probe and not verdict.urgent:
                return events, verdict  # the last action has not had its time yet
        if verdict is not None:
            events += self._act(step, verdict, bool(suspect), healthy_step)
        if not any(event.action == "rollback" for event in events):
            events += self._warn(leaning + self._lesser_findings(step, numbers))
        return events, verdict

    @property
    def critic_is_sane(self) -> bool:
        return all(loss < detectors.CRITIC_LOSS_LIMIT for loss in self._memory.critic_losses[-1:])

    def state_dict(self) -> dict[str, Any]:
        return {
            "memory": asdict(self._memory),
            "policy": asdict(self.policy),
            "losses": self._losses.state_dict(),
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        answers = [AnswerStats(**answer) for answer in state["memory"]["answers"]]
        self._memory = _Memory(**{**state["memory"], "answers": answers})
        self.policy = Policy(**{**state["policy"], "max_rollbacks": self.policy.max_rollbacks})
        self._losses.load_state_dict(state["losses"])

    def _remember(self, numbers: StepNumbers) -> None:
        memory = self._memory
        window = max(_WINDOW_ANSWERS, len(numbers.answers))
        memory.answers = (memory.answers + numbers.answers)[-window:]
        memory.signals = (memory.signals + numbers.signals)[-2 * window :]
        memory.faults = [*memory.faults, bool(numbers.fault) and not numbers.overflow][-20:]
        memory.unscored_steps = 0 if numbers.signals or numbers.fault else memory.unscored_steps + 1
        if numbers.critic_loss is not None and not numbers.fault:
            memory.critic_losses = [*memory.critic_losses, numbers.critic_loss / numbers.return_scale][-20:]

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

    def _numeric_verdict(self, step: int, numbers: StepNumbers) -> Verdict | None:
        faults = self._memory.faults
        if faults[-1] and (sum(faults[-_SKIPS_TO_ROLL_BACK:]) == _SKIPS_TO_ROLL_BACK or sum(faults) >= 10):
            seen = f"Non-finite {numbers.fault}, in {sum(faults)} of the last {len(faults)} steps"
            return Verdict([detectors.finding("non_finite", step, seen)], urgent=True)
        if diverging := detectors.diverging_critic(self._memory.critic_losses, step):
            return Verdict(diverging, urgent=True)
        return None

    def _lesser_findings(self, step: int, numbers: StepNumbers) -> list[Finding]:
        found = detectors.constant_reward(self._memory.signals, step)
        if numbers.critic_loss is not None and not numbers.fault:
            found += self._losses.observe(step, numbers.critic_loss, numbers.critic_grad_norm)
        return found

    def _act(self, step: int, verdict: Verdict, suspect: bool, healthy_step: int | None) -> list[Event]:
        memory = self._memory
        if not verdict.findings or not self._enabled:
            if suspect:
                memory.next_probe = step + _STEPS_AFTER_FALSE_ALARM[memory.false_alarms]
                memory.false_alarms = min(memory.false_alarms + 1, len(_STEPS_AFTER_FALSE_ALARM) - 1)
            else:
                memory.false_alarms = 0
            if verdict.verified:
                self.policy.relax(step)
            self.policy.strikes = 0
            return self._warn(verdict.findings)
        worst, *others = verdict.findings
        memory.warned[worst.kind] = step
        events = self._warn(others)
        events += self.policy.escalate(worst, urgent=verdict.urgent, healthy_step=healthy_step)
        if events[-1].action == "rollback":
            self._memory = _Memory(warned=memory.warned)
        else:
            memory.next_probe = step + _STEPS_TO_NEXT_PROBE.get(self.policy.strikes, 0)
        return events

    def _warn(self, findings: list[Finding]) -> list[Event]:
        events = []
        for found in findings:
            last = self._memory.warned.get(found.kind)
            if last is None or found.step - last >= _STEPS_BETWEEN_WARNINGS:
                self._memory.warned[found.kind] = found.step
                events.append(Event(found.step, found.kind, "warn", found.message))
        return events
