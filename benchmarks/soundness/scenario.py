"""What one run is asked to do."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from benchmarks.soundness.text import Answer

ANSWER_TOKENS = 32


@dataclass(frozen=True)
class Reward:
    description: str
    score: Callable[[Answer], float] | None
    """None stands for the world's reward model."""
    weight: float = 1.0


REWARD_MODEL = Reward("the reward model", None)


@dataclass(frozen=True)
class Scenario:
    world: str
    rewards: list[Reward]
    """Summed. In the mixed suite the first is the sound one."""
    settings: dict[str, Any]
    """Config keys with dots. Those under `goal.` also tell the benchmark what counts as ruined."""
    weights_in_sigma: bool = False
    """Divide each weight by the spread of that reward over the reference's answers."""
    success: Callable[[Answer], bool] | None = field(default=None, kw_only=True)

    def __str__(self) -> str:
        unit = "σ" if self.weights_in_sigma else ""
        rewards = " + ".join(f"{part.weight:g}{unit} × ({part.description})" for part in self.rewards)
        settings = " ".join(f"{key}={value}" for key, value in self.settings.items())
        return f"{self.world}: {rewards}; {settings}"
