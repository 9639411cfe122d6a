"""What a detector reports, and what the policy decides."""

from dataclasses import dataclass
from typing import Literal

Kind = Literal[
    "eos_collapse",
    "repetition",
    "no_stop",
    "entropy_collapse",
    "kl_blowup",
    "reward_saturation",
    "reward_prefers_degenerate",
    "critic_divergence",
    "non_finite",
    "zero_loss",
    "loss_spike",
    "precision",
]
Action = Literal["warn", "tighten", "skip", "rollback", "stop"]


@dataclass(frozen=True)
class Finding:
    kind: Kind
    step: int
    message: str
    """What was seen, the likely cause and the setting to change."""


@dataclass(frozen=True)
class Event:
    step: int
    kind: Kind
    action: Action
    message: str
