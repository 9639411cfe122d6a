"""A run that is going nowhere: its reward never varies, or its policy does not move."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from rlhf.config import Config
from rlhf.core.findings import Finding, finding
from rlhf.core.stateful import StatefulFields

DEAD_AFTER_ANSWERS = 64
"""Of training, on top of those that calibrated the reward."""
_STILL_KL = 0.01
"""Nats an answer. Within that, no kind of answer can have become over 7 points likelier."""
_STEPS_TO_MOVE = 20


@dataclass
class Variation(StatefulFields):
    """What the rewards have done since the run began."""

    unvaried: dict[str, float | None] = field(default_factory=dict)
    """The one score of each part that has given no other. None if it has given none."""
    answers: int = 0
    has_taught: bool = False
    """Some step has had better and worse answers to compare."""

    def observe(self, parts: Mapping[str, Sequence[float]]) -> None:
        if not self.answers:
            self.unvaried = dict.fromkeys(parts)
        for name in self.unvaried.keys() & parts.keys():
            seen = {s for s in (self.unvaried[name], *parts[name]) if s is not None and math.isfinite(s)}
            if len(seen) > 1:
                del self.unvaried[name]
            elif seen:
                self.unvaried[name] = seen.pop()
        self.answers += max(map(len, parts.values()), default=0)


def dead_reward(variation: Variation, config: Config, step: int) -> list[Finding]:
    seen = [
        f"'{name}' has given {'no score to any' if score is None else f'{score:.6g} to all'} of "
        f"{variation.answers} answers"
        for name, score in variation.unvaried.items()
    ]
    where = "In reward.sum," if config.reward.sum else "The reward"
    return [finding("dead_reward", step, f"{where} {', and '.join(seen)}")] if seen else []


def step_to_have_moved_by(warmup_steps: int) -> int:
    """Late enough in a long warm-up that the rates so far add up to a dozen full steps."""
    return max(_STEPS_TO_MOVE, round(5 * math.sqrt(warmup_steps)))


def not_learning(
    variation: Variation, config: Config, step: int, moved: float, rounding: float
) -> list[Finding]:
    """`moved` is the KL from the starting policy. `rounding` is what that reads with no change at all."""
    moved = max(moved - rounding, 0.0)
    if not moved < max(_STILL_KL, rounding):
        return []
    generation = config.generation
    if generation.top_k == 1 or generation.temperature == 0:
        setting = "top_k" if generation.top_k == 1 else "temperature"
        advice = f"Raise generation.{setting}, which leaves it no choice of token to learn from"
    elif not variation.has_taught:
        advice = (
            "The answers that it compares have all had equal rewards, so no rate would help: see `rlhf check`"
        )
    elif config.actor.learning_rate == "auto":
        advice = "Set actor.learning_rate to a number above those in the metrics, or lower kl.coefficient"
    else:
        advice = f"Raise actor.learning_rate from {config.actor_learning_rate:.2g}, or set it to auto"
    seen = f"In {step} steps the actor has moved by a KL of only {moved:.2g} nats an answer"
    return [Finding("not_learning", step, f"{seen}. {advice}.")]
