"""Watches each step's numbers and answers, which cost nothing, and says when they call for a probe."""

import math
from dataclasses import asdict, dataclass, replace
from typing import Any

from rlhf.config import Config
from rlhf.core.estimate import Estimate
from rlhf.core.findings import Event, Finding, Kind, finding
from rlhf.guards import limits
from rlhf.guards.detectors import CRITIC_LOSS_LIMIT, DETECTORS, RL_DETECTORS, Effect
from rlhf.guards.history import WINDOW_ANSWERS, History, StepNumbers
from rlhf.guards.loss_trends import SUPERVISED
from rlhf.guards.loss_watch import TRAINING_SPIKE_FACTOR, LossWatch
from rlhf.guards.measures import Expected, Survey
from rlhf.guards.reading import Reading
from rlhf.guards.trends import Settings, Trends

SKIPPED_ANSWERS = "skipped_answers"
"""The reward logs under this name how many answers it failed on, and gave no score."""
_STEPS_BETWEEN_WARNINGS = 50
_MOST_STEPS_UNREAD = 8
_STEPS_AFTER_FALSE_ALARM = (5, 10, 20, 40)


@dataclass(frozen=True)
class Observation:
    skips: list[Event]
    found: dict[Effect, list[Finding]]
    wants_probe: bool


@dataclass
class Alarms:
    """What keeps one cause from calling for probe after probe."""

    false_alarms: int = 0
    quiet_until: int = 0
    probed_kl: float | None = None
    """That of the training answers at the last probe."""


class Monitor:
    def __init__(self, config: Config) -> None:
        self._config, is_rl = config, config.task == "rl"
        self._detectors = DETECTORS | RL_DETECTORS if is_rl else DETECTORS
        self._losses = LossWatch("critic's loss") if is_rl else LossWatch(spike_factor=TRAINING_SPIKE_FACTOR)
        self._history, self._trends, self._alarms = History(), self._new_trends(), Alarms()
        self._warned: dict[Kind, int] = {}
        self._is_alarmed = False

    def observe(self, step: int, numbers: StepNumbers, is_tight: bool = False) -> Observation:
        self._history.add(numbers)
        guards = self._config.guards
        found: dict[Effect, list[Finding]] = {"stop": [], "rollback": [], "probe": [], "warn": []}
        for detector, effect in self._detectors.items():
            for each in detector(self._history, step):
                is_waived = each.kind in guards.warn_only or (effect == "stop" and not guards.enabled)
                found["warn" if is_waived else effect].append(each)
        if is_tight:  # the guards themselves are now moving these figures
            self._trends = self._new_trends()
        for each in self._trends.observe(step, numbers.row):
            found["warn" if each.kind in ("no_signal", *guards.warn_only) else "probe"].append(each)
        if numbers.critic_loss is not None:
            found["warn"] += self._losses.observe(step, numbers.critic_loss, numbers.row["critic_grad_norm"])
        elif not numbers.fault:
            found["warn"] += self._losses.observe(step, numbers.row.get("loss"), numbers.row.get("grad_norm"))
        self._is_alarmed = step >= self._alarms.quiet_until and bool(
            found["probe"] or self._answers_look_broken(step, numbers)
        )
        skips = _skips(step, numbers) + self._reward_errors(step, numbers)
        return Observation(skips, found, self._is_alarmed or self._has_moved_far())

    def probed(self, step: int, is_broken: bool) -> None:
        """Each alarm that a probe does not bear out doubles the wait before the next."""
        alarms = self._alarms
        alarms.probed_kl = self._kl().mean
        if is_broken and self._config.guards.enabled:
            alarms.false_alarms = 0
        elif self._is_alarmed:
            alarms.quiet_until = step + _STEPS_AFTER_FALSE_ALARM[alarms.false_alarms]
            alarms.false_alarms = min(alarms.false_alarms + 1, len(_STEPS_AFTER_FALSE_ALARM) - 1)

    def start_again(self) -> None:
        """After a rollback, the latest steps say nothing about the actor."""
        self._history, self._alarms = History(), Alarms()

    def warn(self, findings: list[Finding], always: bool = False) -> list[Event]:
        """Leaves out the kinds that were warned of lately, unless `always`."""
        events = []
        for found in findings:
            if always or found.step - self._warned.get(found.kind, -math.inf) >= _STEPS_BETWEEN_WARNINGS:
                self._warned[found.kind] = found.step
                events.append(found.decided("warn"))
        return events

    def has_warned(self, *kinds: Kind) -> bool:
        return any(kind in self._warned for kind in kinds)

    @property
    def critic_is_sane(self) -> bool:
        return all(loss < CRITIC_LOSS_LIMIT for loss in self._history.critic_losses[-1:])

    def state_dict(self) -> dict[str, Any]:
        return {
            "history": asdict(self._history),
            "alarms": asdict(self._alarms),
            "warned": self._warned,
            "trends": self._trends.state_dict(),
            "losses": self._losses.state_dict(),
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        history = state["history"]
        answers = [Reading.from_dict(each) for each in history["answers"]]
        ranked = [(score, fault) for score, fault in history["ranked"]]
        self._history = replace(History(**history), answers=answers, ranked=ranked)
        self._alarms, self._warned = Alarms(**state["alarms"]), dict(state["warned"])
        self._trends.load_state_dict(state["trends"])
        self._losses.load_state_dict(state["losses"])

    def _new_trends(self) -> Trends:
        if self._config.task == "rl":
            return Trends()
        return Trends(SUPERVISED, Settings(learning_rate="the learning rate"))

    def _reward_errors(self, step: int, numbers: StepNumbers) -> list[Event]:
        if not (failed := _failed_answers(numbers)):
            return []
        seen = (
            f"The reward failed on {failed} of {len(numbers.answers)} answers, which get no score, as "
            f"reward.on_error is skip. The metrics count them at every step, as reward/{SKIPPED_ANSWERS}."
        )
        return [replace(event, action="skip") for event in self.warn([Finding("reward_error", step, seen)])]

    def _answers_look_broken(self, step: int, numbers: StepNumbers) -> bool:
        """They are read once the window holds new ones."""
        answers, config = self._history.answers, self._config
        if not answers or step % min(math.ceil(WINDOW_ANSWERS / len(numbers.answers)), _MOST_STEPS_UNREAD):
            return False
        expected = Expected(numbers.reference, config.goal, config.kl.target)
        surveys = Survey(answers), Survey(numbers.reference)
        return bool(limits.judge(*surveys, expected, step, config.guards.warn_only).findings)

    def _has_moved_far(self) -> bool:
        """Degeneration takes a move from the reference, so probes follow the KL as well as the clock."""
        kl, alarms = self._kl(), self._alarms
        if alarms.probed_kl is None:
            alarms.probed_kl = kl.mean
        return kl.mean - kl.error > max(alarms.probed_kl + 3, 1.5 * alarms.probed_kl)

    def _kl(self) -> Estimate:
        return Estimate.of([answer.stats.kl for answer in self._history.answers])


def _failed_answers(numbers: StepNumbers) -> int:
    return round(numbers.row.get(f"reward/{SKIPPED_ANSWERS}") or 0)


def _skips(step: int, numbers: StepNumbers) -> list[Event]:
    if numbers.overflow:
        seen = f"fp16 overflow in {numbers.fault}: update skipped and the loss scale halved."
        return [Event(step, "precision", "skip", f"{seen} This is normal now and then.")]
    if numbers.fault:
        return [
            finding("non_finite", step, f"Non-finite {numbers.fault}: the update is skipped").decided("skip")
        ]
    if (unscored := len(numbers.answers) - len(numbers.signals) - _failed_answers(numbers)) > 0:
        seen = f"Non-finite reward for {unscored} of {len(numbers.answers)} answers"
        done = "They are left out, or ranked last if degenerate. Check the reward for a division by zero."
        return [Event(step, "non_finite", "skip", f"{seen}. {done}")]
    return []
