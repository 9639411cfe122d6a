"""What an algorithm is given, and what it gives back."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Protocol

from torch import Tensor

from rlhf.core.stateful import Stateful
from rlhf.engine.base import Learner
from rlhf.rollout.answer import Answer, Replay


@dataclass
class Experience:
    answer: Answer
    reference: Replay
    signal: float
    """The shaped reward, in σ."""
    advantages: Tensor = field(init=False)  # [tokens]; set by the algorithm


@dataclass(frozen=True)
class ScoredBatch:
    own: dict[int, Experience]
    """This rank's answers, by their row in the batch."""
    signals: dict[int, float]
    """Every rank's. A row with no score is in neither."""
    kl_coefficient: float


class Algorithm(Protocol):
    """Methods are called in this order, the last two for each minibatch. All but the last are collective."""

    learners: dict[str, Learner]
    """Models of its own, which are stepped, saved and exported with the actor."""
    states: dict[str, Stateful]

    def calibrate(self, answers: Sequence[Answer]) -> None:
        """Sees this rank's share of the reference's answers, before step 1."""
        ...

    def begin(self, batch: ScoredBatch) -> None: ...

    def estimate(self, rows: list[int], tokens: int) -> dict[str, Tensor]:
        """Set these rows' advantages, and leave gradients in its own models. Returns their losses."""
        ...

    def policy_loss(self, group: Sequence[Experience], logprobs: Tensor) -> Tensor:
        """Summed over the group's tokens, which lie end to end."""
        ...
