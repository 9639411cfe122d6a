"""A run's length and learning rate as functions of the step, so that they need no state to resume."""

import math

from rlhf.config.schema import TrainConfig

_DECAYING_SHARE = 0.4


def total_steps(train: TrainConfig, examples: int, step: int = 0, position: int = 0) -> int:
    """Passes over the data are counted in examples, since a resumed run may have another batch size."""
    if train.data_passes is None:
        return train.steps
    return step + math.ceil((train.data_passes * examples - position) / train.batch_size)


def learning_rate_factor(schedule: str, step: int, warmup_steps: int, total_steps: int) -> float:
    """`step` counts from 1. Neither the first step nor the last is wasted on a rate of 0."""
    if schedule == "constant":
        return 1.0
    if step <= warmup_steps:
        return step / warmup_steps
    progress = (step - 1 - warmup_steps) / max(1, total_steps - warmup_steps)
    if schedule in ("linear", "polynomial"):  # transformers' polynomial has power 1
        return 1 - progress
    if schedule == "warmup_stable_decay":
        return min(1.0, (1 - progress) / _DECAYING_SHARE)
    if schedule in ("cosine", "cosine_with_restarts"):  # and its restarts, one cycle
        return (1 + math.cos(math.pi * progress)) / 2
    return 1.0
