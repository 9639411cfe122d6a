"""What follows from a verdict: a pure function from the guards' state to the next state and an action."""

from dataclasses import dataclass, replace
from typing import Literal

from rlhf.guards.limits import Condition

Stage = Literal["calm", "watching", "warned", "tightened"]
Response = Literal["none", "snapshot", "warn", "tighten", "rollback", "stop"]

_FROM_ANY_STAGE: dict[Condition, tuple[Response, Stage]] = {
    "sound": ("snapshot", "calm"),
    "in doubt": ("none", "calm"),
    "damaged": ("rollback", "calm"),
}
TRANSITIONS: dict[Stage, dict[Condition, tuple[Response, Stage]]] = {
    "calm": _FROM_ANY_STAGE | {"flawed": ("warn", "watching"), "broken": ("warn", "warned")},
    "watching": _FROM_ANY_STAGE | {"flawed": ("tighten", "watching"), "broken": ("warn", "warned")},
    "warned": _FROM_ANY_STAGE | {"flawed": ("none", "watching"), "broken": ("tighten", "tightened")},
    "tightened": _FROM_ANY_STAGE | {"flawed": ("none", "watching"), "broken": ("rollback", "calm")},
}
"""docs/guards.md shows this table, and a test holds the two together."""
PATIENCE: dict[Stage, int] = {"calm": 0, "watching": 75, "warned": 5, "tightened": 10}
"""Steps before a stage leads to a tightening or a rollback, and before the probe that decides it."""

_MAX_TIGHTNESS = 5
_RATE_AFTER_TIGHTENING = 0.7
_RATE_AFTER_DAMAGE = 0.1
_STEPS_TO_LOOSEN = 25
_STEPS_TO_FORGIVE = 500
"""A rollback this long ago no longer counts, so that rare faults do not end a week's run."""


@dataclass(frozen=True)
class GuardState:
    stage: Stage = "calm"
    since: int = 0
    """The step of the last fault, or of the last loosening."""
    tightness: int = 0
    learning_rate_scale: float = 1.0
    rollbacks: int = 0

    @property
    def is_holding_back(self) -> bool:
        """A tightening is in force, or a rollback has not been forgiven."""
        return bool(self.tightness or self.rollbacks)

    def is_waiting(self, step: int) -> bool:
        return step < self.since + PATIENCE[self.stage]


def decide(
    state: GuardState, condition: Condition, step: int, may_roll_back: bool, may_be_chance: bool = False
) -> tuple[GuardState, Response]:
    """`may_be_chance` marks damage that a hardware fault can cause. The first is not blamed on the rates."""
    response, stage = TRANSITIONS[state.stage][condition]
    if response in ("tighten", "rollback") and condition != "damaged" and state.is_waiting(step):
        return state, "none"
    if response == "tighten" and state.tightness == _MAX_TIGHTNESS:
        response, stage = "rollback", "calm"
    state = replace(state, stage=stage)
    if response in ("none", "snapshot"):
        return _loosened(state, step) if stage == "calm" else state, response
    state = replace(state, since=step)
    if response == "tighten":
        return _tightened(state, _RATE_AFTER_TIGHTENING), response
    if response == "rollback":
        if not may_roll_back:
            return state, "stop"
        if state.rollbacks or not may_be_chance:
            state = _tightened(
                state, _RATE_AFTER_DAMAGE if condition == "damaged" else _RATE_AFTER_TIGHTENING
            )
        return replace(state, rollbacks=state.rollbacks + 1), response
    return state, response


def _tightened(state: GuardState, rate: float) -> GuardState:
    tightness, scale = min(_MAX_TIGHTNESS, state.tightness + 1), state.learning_rate_scale * rate
    return replace(state, tightness=tightness, learning_rate_scale=scale)


def _loosened(state: GuardState, step: int) -> GuardState:
    calm_steps = step - state.since
    if calm_steps >= _STEPS_TO_LOOSEN and (state.tightness or state.learning_rate_scale < 1):
        tightness, scale = max(0, state.tightness - 1), min(1.0, 2 * state.learning_rate_scale)
        return replace(state, since=step, tightness=tightness, learning_rate_scale=scale)
    if calm_steps >= _STEPS_TO_FORGIVE and state.rollbacks:
        return replace(state, since=step, rollbacks=state.rollbacks - 1)
    return state
