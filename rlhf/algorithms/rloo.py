"""RLOO (Ahmadian et al., 2024): the whole answer is one action, and its baseline is the others' mean."""

from collections.abc import Sequence

from rlhf.algorithms.groups import GroupAlgorithm


class RLOO(GroupAlgorithm):
    default_ratio = "product"

    @staticmethod
    def compare(returns: Sequence[float]) -> list[float]:
        total, others = sum(returns), len(returns) - 1
        return [own - (total - own) / others for own in returns]
