"""The learning rate as a function of the step, so that it needs no state to resume."""

import math


def learning_rate_factor(schedule: str, step: int, warmup_steps: int, total_steps: int) -> float:
    """`step` counts from 1. Neither the first step nor the last is wasted on a rate of 0."""
    if schedule == "constant":
        return 1.0
    if step <= warmup_steps:
        return step / warmup_steps
    progress = (step - 1 - warmup_steps) / max(1, total_steps - warmup_steps)
    if schedule in ("linear", "polynomial"):  # transformers' polynomial has power 1
        return 1 - progress
    if schedule in ("cosine", "cosine_with_restarts"):  # and its restarts, one cycle
        return (1 + math.cos(math.pi * progress)) / 2
    return 1.0
