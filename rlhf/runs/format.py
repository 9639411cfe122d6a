"""A checkpoint's manifest, as users have it on disk. A change here needs a new version and a migration.

Every manifest is held to this before it is written, so no change to a class can alter the format.
"""

from typing import Any, NotRequired

from pydantic import TypeAdapter
from typing_extensions import TypedDict  # pydantic takes typing's only from Python 3.12

VERSION = 3
COMPUTE_TYPE = "computed in"
"""An optional key of a state's `origin`. Without it, a run on a CPU under `train.dtype: auto` was in fp32."""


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
    calibration: Calibration
    sampling: dict[str, Any]
    """The settings that the calibration holds for."""
    charges_early_ends: bool
    """A run that began without this part of the signal goes on without it."""


class Kept(TypedDict):
    step: int
    merit: float | None
    gain: float
    blend: str
    checkpoint: int | None
    field: str | None
    """Where the weights are, by default in this checkpoint. With no field they are the starting model's."""


class Keeper(TypedDict):
    merit_by: str
    latest: Kept | None
    peak: Kept | None


class Memory(TypedDict):
    answers: list[Answer]
    signals: list[float]
    critic_losses: list[float]
    faults: list[bool]
    ranked: list[tuple[float, str]]
    mismatches: list[bool]
    unscored_steps: int
    next_probe: int
    probed_kl: float | None
    flickering: bool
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
    verified_kl: float
    eased: float


class Losses(TypedDict):
    sizes: list[float]
    zero_streak: int
    zero_since: int


class Series(TypedDict):
    count: int
    first: list[float]
    latest: list[float]
    peaks: list[list[float]]
    lowest: float
    highest: float
    squared_jumps: float
    largest_squared_jump: float


class Guards(TypedDict):
    memory: Memory
    policy: Policy
    losses: Losses
    trends: dict[str, Series]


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
    kept: Keeper
    baseline: NotRequired[Baseline]
    """This and the fields below are RL's."""
    kl_factor: NotRequired[float]
    whitener: NotRequired[Whitener]


class Content(TypedDict):
    shards: dict[str, int]
    """The CRC-32 of each file."""
    updates: dict[str, int]
    state: State


def require_layout(content: dict[str, Any]) -> None:
    TypeAdapter(Content).validate_python(content, strict=True, extra="forbid")


def migrated(content: dict[str, Any], version: int) -> dict[str, Any]:
    """A manifest's content in today's layout. The files stay as they are."""
    state = content["state"]
    if version == 1:
        state["baseline"] = {"calibration": state["baseline"]["calibration"], "sampling": {}}
        state["guards"]["memory"] |= {"ranked": [], "mismatches": [], "probed_kl": None, "flickering": False}
        state["guards"]["trends"] = {}
        kept = None
        for step in state["progress"]["healthy_steps"][-1:]:
            kept = {"step": step, "merit": None, "gain": 0.0, "blend": ""}
            kept |= {"checkpoint": step, "field": "weight"}
        state["kept"] = {"merit_by": "", "latest": kept, "peak": kept}
    if version <= 2:
        state["guards"]["policy"] |= {"verified_kl": 0.0, "eased": 0.0}
        state["baseline"]["charges_early_ends"] = False
    return content
