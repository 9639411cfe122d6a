"""A checkpoint's manifest, as users have it on disk. A change here needs a new version and a migration.

Every manifest is held to this before it is written, so no change to a class can alter the format.
"""

from typing import Any, NotRequired

from pydantic import TypeAdapter
from typing_extensions import TypedDict  # pydantic takes typing's only from Python 3.12

VERSION = 1


class Answer(TypedDict):
    content: int
    finished: bool
    distinct: float
    marker_tokens: int
    fingerprint: int | None
    tokens: int
    entropy: float
    kl: float
    early_end: float
    reference_early_end: float


class Progress(TypedDict):
    step: int
    applied_steps: int
    weights_step: int
    position: int
    healthy_steps: list[int]
    best_step: int | None
    best_reward: float | None


class Calibration(TypedDict):
    mean: float | None
    std: float | None


class Baseline(TypedDict):
    floor: int
    spelled_markers: list[str]
    answers: list[Answer]
    floor_free: dict[str, float]
    calibration: Calibration


class Memory(TypedDict):
    answers: list[Answer]
    signals: list[float]
    critic_losses: list[float]
    faults: list[bool]
    unscored_steps: int
    next_probe: int
    false_alarms: int
    warned: dict[str, int]


class Policy(TypedDict):
    max_rollbacks: int
    tightness: int
    learning_rate_scale: float
    strikes: int
    rollbacks: int
    ever_tightened: bool
    calm_since: int


class Losses(TypedDict):
    sizes: list[float]
    zero_streak: int
    zero_since: int


class Guards(TypedDict):
    memory: Memory
    policy: Policy
    losses: Losses


class Whitener(TypedDict):
    mean: float
    mean_square: float


class LossScale(TypedDict):
    value: float
    enabled: bool
    clean_updates: int


class State(TypedDict):
    origin: dict[str, Any]
    log_sizes: dict[str, int]
    progress: Progress
    guards: Guards
    loss_scale: LossScale
    baseline: Baseline
    kl_factor: float
    whitener: NotRequired[Whitener]


class Content(TypedDict):
    shards: dict[str, int]
    """The CRC-32 of each file."""
    updates: dict[str, int]
    state: State


def require_layout(content: dict[str, Any]) -> None:
    TypeAdapter(Content).validate_python(content, strict=True, extra="forbid")
