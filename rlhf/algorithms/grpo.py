"""GRPO (Shao et al., 2024): an answer's baseline is its group's mean, and each token's ratio is clipped."""

from collections.abc import Sequence
from statistics import fmean

from rlhf.algorithms.groups import GroupAlgorithm


class GRPO(GroupAlgorithm):
    # One divisor for all changes only the length of the step. The paper's, one for each group, also changes
    # its direction: it weights prompts unequally, and prefers a sure reward to a larger expected one.
    default_scale = "batch"
    default_ratio = "token"

    @staticmethod
    def compare(returns: Sequence[float]) -> list[float]:
        mean = fmean(returns)
        return [own - mean for own in returns]
