"""The three stages, and what each of them has of its own."""

import math
from typing import Annotated, Any, Literal, get_args

from pydantic import BeforeValidator, Field

from rlhf.config.section import Section

Stage = Literal["sft", "reward", "rl"]
STAGES: tuple[Stage, ...] = get_args(Stage)


def shares_of(text: str) -> list[float]:
    return [float(share) for share in text.split(",")]


def _three_shares(given: Any) -> str:
    text = ",".join(map(str, given)) if isinstance(given, list) else str(given)
    try:
        shares = shares_of(text)
    except ValueError:
        shares = []
    if len(shares) != 3 or not all(0 <= share < math.inf for share in shares) or not any(shares):
        raise ValueError(f"'{text}' must be three shares such as 2,4,4")
    return text


Shares = Annotated[str, BeforeValidator(_three_shares)]
"""Of the data, one for each stage."""


class PipelineConfig(Section):
    sft: dict[str, Any] = Field(default_factory=dict)
    """Settings for the [pipeline's](stages.md#the-pipeline) first stage alone: `{train: {steps: 50}}`."""
    reward: dict[str, Any] = Field(default_factory=dict)
    """The same for the reward model's training."""
    rl: dict[str, Any] = Field(default_factory=dict)
    """The same for RL."""

    def sets(self, stage: Stage, section: str, key: str) -> bool:
        own = getattr(self, stage).get(section)
        return isinstance(own, dict) and key in own
