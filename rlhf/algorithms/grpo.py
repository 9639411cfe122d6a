"""GRPO (Shao et al., 2024): an answer's baseline is its group's mean, and each token's ratio is clipped.

Returns are already divided by the deviation of the reference's scores. The paper divides by the group's own,
which prefers a sure reward to a larger expected one: that is `group.scale: group`.
"""

from collections.abc import Sequence
from statistics import fmean

from rlhf.algorithms.groups import GroupAlgorithm


class GRPO(GroupAlgorithm):
    default_ratio = "token"

    @staticmethod
    def compare(returns: Sequence[float]) -> list[float]:
        mean = fmean(returns)
        return [own - mean for own in returns]
