"""Reads what a running `transformers.Trainer` does not hand to its callbacks."""

import inspect
import math
from typing import Any

import torch
from transformers import Trainer

from rlhf.compat.trainer_weights import largest_size


class LossTap:
    """Adds up what `training_step` returns: the loss before it is filtered, averaged or rounded."""

    def __init__(self, trainer: Trainer) -> None:
        self.trainer = trainer
        self._total: torch.Tensor | float = 0.0
        self._training_step = trainer.training_step
        trainer.training_step = self

    def __call__(self, *args: Any, **kwargs: Any) -> torch.Tensor:
        loss = self._training_step(*args, **kwargs)
        self._total = self._total + loss.detach().float().mean()
        return loss

    def take(self) -> float:
        total, self._total = self._total, 0.0
        return float(total)

    def remove(self) -> None:
        self.trainer.training_step = self._training_step


class FigureTap:
    """TRL's trainers list each step's figures in `_metrics`, and empty it when they log."""

    def __init__(self, trainer: Trainer) -> None:
        self._trainer = trainer
        self._read: dict[str, tuple[list[Any], int]] = {}

    def take(self) -> dict[str, float]:
        """The mean of what was added to each list since the last call."""
        metrics = getattr(self._trainer, "_metrics", None)
        if not isinstance(metrics, dict):
            return {}
        figures = {}
        for name, values in metrics.get("train", metrics).items():
            if not isinstance(values, list):
                continue
            known, count = self._read.get(name, (None, 0))
            added = values[count if values is known and count <= len(values) else 0 :]
            self._read[name] = (values, len(values))
            if added := [value for value in added if isinstance(value, int | float)]:
                figures[name] = sum(added) / len(added)
        return figures


def calling_trainer() -> Trainer | None:
    """Callbacks are handed neither the Trainer nor the unfiltered loss, but it is the one calling."""
    frame = inspect.currentframe()
    while frame is not None:
        if isinstance(caller := frame.f_locals.get("self"), Trainer):
            return caller
        frame = frame.f_back
    return None


def gradient_size(trainer: Trainer, model: torch.nn.Module) -> float:
    if not trainer.is_deepspeed_enabled:
        return largest_size(weight.grad for weight in model.parameters() if weight.grad is not None)
    if trainer.accelerator.optimizer_step_was_skipped:
        return math.nan  # the engine would repeat its last norm
    return float(trainer.model_wrapped.get_global_grad_norm() or 0.0)


def loss_scale(trainer: Trainer) -> float:
    if trainer.is_deepspeed_enabled:
        return float(getattr(trainer.model_wrapped.optimizer, "loss_scale", 1.0))
    scaler = trainer.accelerator.scaler
    return 1.0 if scaler is None else scaler.get_scale()


def mean_over_ranks(trainer: Trainer, *values: float) -> list[float]:
    """A NaN on one rank reaches all of them, so that they decide alike."""
    return trainer.accelerator.reduce(torch.tensor(values, device=trainer.args.device), "mean").tolist()
