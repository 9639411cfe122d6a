"""Tells the user of answers that a reward failed on, and ends the run if they become many."""

import math
from collections.abc import Callable, Sequence

from rlhf.core.errors import RewardError
from rlhf.rewards.source import Failure

_WINDOW_ANSWERS = 128
_FEWEST_TO_STOP = 8
_STEPS_BETWEEN_NOTES = 50


class Skips:
    """It is shown the whole batch on every rank, so all ranks stop together."""

    def __init__(self, section: str, largest_share: float, note: Callable[[str], None]) -> None:
        self._section, self._largest_share, self._note = section, largest_share, note
        self._recent: list[Failure | None] = []
        self._noted_at: dict[str, float] = {}

    def in_training(self, outcomes: Sequence[Failure | None], step: int) -> None:
        self._recent = [*self._recent, *outcomes][-max(_WINDOW_ANSWERS, len(outcomes)) :]
        if any(outcomes):
            self._stop_if_many(self._recent)
        self._tell(outcomes, "training answers", step)

    def in_measuring(self, outcomes: Sequence[Failure | None], step: int) -> None:
        """A calibration or an evaluation."""
        self._stop_if_many(outcomes)
        self._tell(outcomes, "answers of a calibration or an evaluation", step)

    def in_probing(self, outcomes: Sequence[Failure | None]) -> None:
        """A reward may well fail on every empty answer, so made-up ones stop nothing."""
        self._tell(outcomes, "answers that were made up to probe it", 0)

    def _stop_if_many(self, outcomes: Sequence[Failure | None]) -> None:
        failures = list(filter(None, outcomes))
        if len(failures) >= _FEWEST_TO_STOP and len(failures) > self._largest_share * len(outcomes):
            raise RewardError(
                f"The reward failed on {len(failures)} of the last {len(outcomes)} answers, too many to "
                f"skip. The latest: {failures[-1].message}\n"
                f"Mend the reward, or raise {self._section}.max_skipped_share."
            )

    def _tell(self, outcomes: Sequence[Failure | None], which: str, step: int) -> None:
        failures = list(filter(None, outcomes))
        if failures and step - self._noted_at.get(which, -math.inf) >= _STEPS_BETWEEN_NOTES:
            self._noted_at[which] = step
            self._note(
                f"The reward failed on {len(failures)} of {len(outcomes)} {which}. They get no score, as "
                f"{self._section}.on_error is skip. The first: {failures[0].message}"
            )
