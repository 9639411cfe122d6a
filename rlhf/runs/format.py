"""A checkpoint's manifest, as users have it on disk. A change here needs a new version and a migration.

Every manifest is held to this before it is written, so no change to a class can alter the format.
"""

from collections.abc import Sequence
from typing import Any, NotRequired

from pydantic import TypeAdapter
from typing_extensions import TypedDict  # pydantic takes typing's only from Python 3.12

VERSION = 6
COMPUTE_TYPE = "computed in"
"""An optional key of a state's `origin`. Without it, a run on a CPU under `train.dtype: auto` was in fp32."""
DEFAULTS = "defaults"
"""The key of an RL run's `origin` that holds the defaults it began with."""


class AnswerStats(TypedDict):
    content: int
    finished: bool
    distinct: float
    marker_tokens: int
    tokens: int
    entropy: float
    kl: float
    early_end: float
    reference_early_end: float


class Answer(TypedDict):
    prompt: str
    text: str
    stats: AnswerStats
    markers: Sequence[str]
    tokens: list[int]
    surprises: list[float]
    relevance: float | None


class Progress(TypedDict):
    step: int
    applied_steps: int
    weights_step: int
    position: int


class Calibration(TypedDict):
    mean: float | None
    std: float | None


class Baseline(TypedDict):
    calibration: Calibration
    sampling: dict[str, Any]
    """The settings that the calibration holds for."""


class Snapshot(TypedDict):
    step: int
    blend: str
    checkpoint: int | None
    field: str | None
    """Where the weights are, by default in this checkpoint. With no field they are the starting model's."""


class Snapshots(TypedDict):
    latest: Snapshot | None
    best: Snapshot | None
    best_score: float | None
    best_gain: float
    scored_by: str
    """A digest of the settings that the score holds for."""
    sound_checkpoints: list[int]


class History(TypedDict):
    answers: list[Answer]
    signals: list[float]
    critic_losses: list[float]
    faults: list[bool]
    ranked: list[tuple[float, str]]
    mismatches: list[bool]
    unscored_steps: int


class Alarms(TypedDict):
    false_alarms: int
    quiet_until: int
    probed_kl: float | None


class Policy(TypedDict):
    stage: str
    since: int
    tightness: int
    learning_rate_scale: float
    rollbacks: int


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
    history: History
    alarms: Alarms
    warned: dict[str, int]
    policy: Policy
    losses: Losses
    trends: dict[str, Series]


class Whitener(TypedDict):
    mean: float
    mean_square: float


class AutoRate(TypedDict):
    rate: float | None
    curvature: float | None
    measured: int


class Variation(TypedDict):
    unvaried: dict[str, float | None]
    answers: int
    has_taught: bool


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
    snapshots: Snapshots
    baseline: NotRequired[Baseline]
    """This and the fields below are RL's."""
    kl_factor: NotRequired[float]
    whitener: NotRequired[Whitener]
    auto_rate: NotRequired[AutoRate]
    variation: NotRequired[Variation]


class Content(TypedDict):
    shards: dict[str, int]
    """The CRC-32 of each file. In this order, a tensor's pieces make up the whole of it, flattened."""
    shapes: dict[str, dict[str, list[int]]]
    """By model and tensor. A tensor that is not listed lies in one file, in its own shape."""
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
    if version <= 3:
        _from_version_3(state)
    if version <= 4 and "baseline" in state:
        state["auto_rate"] = {"rate": None, "curvature": None, "measured": 0}
        # What the rewards did so far is not known, so none is taken for dead.
        state["variation"] = {
            "unvaried": {},
            "answers": max(1, state["progress"]["position"]),
            "has_taught": True,
        }
    if version <= 5:
        content["shapes"] = {}
    return content


def _from_version_3(state: dict[str, Any]) -> None:
    """Version 2 lacks only fields that are no longer read."""
    guards, progress, kept = state["guards"], state["progress"], state.pop("kept")
    memory, policy = guards.pop("memory"), guards["policy"]
    # The latest answers were stored without their text, so the window fills again.
    guards["history"] = {name: memory[name] for name in History.__annotations__} | {"answers": []}
    guards["warned"] = memory["warned"]
    guards["alarms"] = {name: memory[name] for name in ("false_alarms", "probed_kl")} | {"quiet_until": 0}
    guards["policy"] = {name: policy[name] for name in Policy.__annotations__.keys() & policy.keys()} | {
        "stage": ("calm", "warned", "tightened")[min(policy["strikes"], 2)],
        "since": policy["calm_since"],
    }
    best, best_step, best_reward = kept["peak"], progress.pop("best_step"), progress.pop("best_reward")
    if best_step is not None:
        best = {"step": best_step, "blend": "", "checkpoint": best_step, "field": "weight"}
        best |= {"merit": best_reward, "gain": 0.0}
    elif best and best["merit"] is None:
        best = None
    state["snapshots"] = {
        name: snapshot and {key: snapshot[key] for key in Snapshot.__annotations__}
        for name, snapshot in (("latest", kept["latest"]), ("best", best))
    } | {
        "best_score": best and best["merit"],
        "best_gain": best["gain"] if best else 0.0,
        "scored_by": kept["merit_by"],
        "sound_checkpoints": progress.pop("healthy_steps"),
    }
    state.get("baseline", {}).pop("charges_early_ends", None)
