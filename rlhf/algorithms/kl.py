"""KL estimates, and the controller of the penalty."""

from dataclasses import dataclass

from torch import Tensor

_MIN_TIGHTENED = 0.05
"""What a guard starts from when the user has set a weaker penalty, or none."""


def approximate_kl(log_ratio: Tensor) -> Tensor:
    """A per-token estimate of the KL from the sampling policy, never negative."""
    return log_ratio.expm1() - log_ratio


@dataclass
class KLController:
    """The one owner of the coefficient. The guards tell it only how far they have tightened."""

    initial: float
    target: float | None
    factor: float = 1.0

    def coefficient(self, tightness: int = 0) -> float:
        adapted = self.initial * self.factor
        return max(adapted, _MIN_TIGHTENED) * 2**tightness if tightness else adapted

    def observe(self, kl: float, tightness: int = 0) -> None:
        """Rises up to 10% a step and falls 2%: too much KL does harm, too little only costs time.

        While the guards are tight it does not fall, which would undo what they did.
        """
        if self.target is not None:
            error = min(max(kl / self.target - 1, 0.0 if tightness else -0.2), 1.0)
            self.factor = min(max(self.factor * (1 + 0.1 * error), 0.25), 100.0)

    def state_dict(self) -> float:
        return self.factor

    def load_state_dict(self, state: float) -> None:
        self.factor = state
