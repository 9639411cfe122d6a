"""What an algorithm is given, and what it gives back."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple, Protocol

from torch import Tensor

from rlhf.core.stateful import Stateful
from rlhf.engine.base import Learner
from rlhf.rollout.answer import Answer, Replay


@dataclass
class Experience:
    answer: Answer
    signal: float
    """The shaped reward, in σ."""
    weight: float = 1.0
    """How many answers' loss it stands for."""
    reference: Replay = field(init=False)  # set if the step made a reference pass
    advantages: Tensor = field(init=False)  # [tokens]; set by the algorithm


def weights_of(items: Sequence[Experience], counts: Sequence[int]) -> Tensor:
    """Each answer's weight, as many times as it has terms in a loss."""
    weights = [item.weight for item, count in zip(items, counts, strict=True) for _ in range(count)]
    return items[0].answer.logprobs.new_tensor(weights)


@dataclass(frozen=True)
class ScoredBatch:
    own: dict[int, Experience]
    """This rank's answers, by their row in the batch."""
    signals: dict[int, float]
    """Every rank's. A row with no score is in neither."""
    kl: Sequence[float]
    """Of every rank's answers, by row."""
    kl_coefficient: float


class Minibatch(NamedTuple):
    own: list[int]
    """This rank's rows. The counts cover all ranks."""
    answers: int
    tokens: int


class PolicyLoss(NamedTuple):
    total: Tensor
    """To be divided by the minibatch's tokens."""
    clipped_tokens: Tensor


class Algorithm(Protocol):
    """Methods are called in this order, the last two for each minibatch. All but the last are collective."""

    learners: dict[str, Learner]
    """Models of its own, which are stepped, saved and exported with the actor."""
    states: dict[str, Stateful]

    def calibrate(self, answers: Sequence[Answer]) -> None:
        """Sees this rank's share of the reference's answers, before step 1."""
        ...

    def begin(self, batch: ScoredBatch) -> None: ...

    def estimate(self, minibatch: Minibatch) -> dict[str, Tensor]:
        """Leave its rows with advantages, and its own models with gradients. Returns their losses."""
        ...

    def policy_loss(self, items: Sequence[Experience], logprobs: Tensor, minibatch: Minibatch) -> PolicyLoss:
        """For a part of the minibatch, whose tokens lie end to end."""
        ...
