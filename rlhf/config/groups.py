"""The settings of the algorithms that compare several answers to one prompt: GRPO and RLOO."""

from typing import Literal

from pydantic import Field

from rlhf.config.section import Section

Ratio = Literal["token", "sequence", "product"]
Average = Literal["token", "answer", "constant", "sum"]


class GroupConfig(Section):
    size: int = Field(default=8, ge=2)
    """Answers to each prompt, under `grpo` and `rloo`. `train.batch_size` still counts answers."""
    scale: Literal["none", "group", "batch"] = "none"
    """Advantages are in σ. `group` and `batch` divide them again, by the deviation of what was just sampled,
    which [changes the objective](algorithms.md#one-objective)."""
    average: Average = "token"
    """The loss is a mean over each `token` of the batch; or a mean over answers of their own mean
    (`answer`), their `sum`, or their sum over `generation.max_answer_tokens` (`constant`)."""
    ratio: Ratio | None = None
    """What is clipped: each `token`'s ratio, their geometric mean over the answer (`sequence`), or their
    `product`. Default: `token` for GRPO, `product` for RLOO."""
    kl_in: Literal["reward", "loss"] = "reward"
    """Where the KL is charged. Only `reward` has the same optimum as PPO."""
    kl_correction: bool = True
    """With the KL in the loss, weight each token's estimate by its ratio. false is the GRPO paper's."""
    redraws: int = Field(default=0, ge=0)
    """At most this many more batches are sampled in a step, to replace groups whose rewards are all equal."""
    flat_share: float = Field(default=0.25, gt=0, le=1)
    """The share of [groups with equal rewards](algorithms.md#groups-with-equal-rewards) that are trained on.
    Each then stands for those left out."""
