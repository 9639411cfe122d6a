"""The numeric guards for anyone's `transformers.Trainer`."""

import inspect
import logging
import math
from collections.abc import Iterable
from typing import Any

import torch
from transformers import Trainer, TrainerCallback, TrainerControl, TrainerState, TrainingArguments

from rlhf.compat.precision import precision_findings
from rlhf.core.findings import Finding, Kind
from rlhf.engine.device import describe_device
from rlhf.guards.loss_watch import EPISODE_GAP, TRAINING_SPIKE_FACTOR, LossWatch

logger = logging.getLogger(__name__)

TYPE_NAMES = {torch.float32: "fp32", torch.bfloat16: "bf16", torch.float16: "fp16"}
SPARE_BYTES = 2**29
SPARE_EVERY = 50


class GuardCallback(TrainerCallback):
    """Warns of precision traps, skips non-finite updates, and stops a dead run with its cause.

    A run is dead once its weights are not finite, or after `patience` steps in a row whose loss or
    gradients are not finite or whose loss is stuck at 0.0.
    """

    def __init__(self, patience: int = 8) -> None:
        if patience < 1:
            raise ValueError(f"patience must be at least 1, not {patience}")
        self.patience = patience
        self._tap: _LossTap | None = None
        self._reset()

    def _reset(self) -> None:
        self.findings: list[Finding] = []
        """One for each kind and episode, the same on every rank."""
        self.stopped_by: Finding | None = None
        self.skipped_steps = 0
        self._watch = LossWatch(spike_factor=TRAINING_SPIKE_FACTOR)
        self._last_seen: dict[Kind, int] = {}
        self._idle_steps = 0
        self._cause: Finding | None = None
        self._spare: _SpareWeights | None = None
        self._speaks = True

    def on_train_begin(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **kwargs: Any
    ) -> None:
        self._detach()  # a run that raised never reached on_train_end
        self._reset()
        self._speaks = state.is_world_process_zero
        trainer, model = _calling_trainer(), kwargs["model"]
        for finding in _precision_traps(args, model):
            self._record(finding)
        if trainer is None:
            self._warn("no Trainer is calling, so only the logged losses are watched.")
            return
        self._tap = _LossTap(trainer)
        sharded = trainer.is_deepspeed_enabled or trainer.is_fsdp_enabled
        if not sharded and sum(weight.nbytes for weight in _trainable(model)) <= SPARE_BYTES:
            self._spare = _SpareWeights(_trainable(model), state.global_step)

    def on_pre_optimizer_step(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **kwargs: Any
    ) -> None:
        if self._tap is None:
            return
        trainer, model = self._tap.trainer, kwargs["model"]
        loss, gradient = _mean_over_ranks(trainer, self._tap.take(), _gradient_size(trainer, model))
        finite = math.isfinite(loss) and math.isfinite(gradient)
        if trainer.is_deepspeed_enabled:  # it has stepped, or skipped, already
            self.skipped_steps += bool(trainer.accelerator.optimizer_step_was_skipped)
        elif not finite:
            model.zero_grad(set_to_none=True)  # optimizers leave a weight with no gradient alone
            self.skipped_steps += 1
        if math.isfinite(loss) and not finite and _loss_scale(trainer) > 1:
            self._idle_steps += 1  # ordinary, for as long as the scaler has room to back off
            return
        self._observe(state.global_step + 1, loss, gradient)

    def on_step_end(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **kwargs: Any
    ) -> None:
        if self._tap is not None:
            self._check_weights(self._tap.trainer, kwargs["model"], state.global_step)
        self._enforce(control)

    def on_epoch_end(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **kwargs: Any
    ) -> None:
        self._enforce(control)

    def on_log(
        self,
        args: TrainingArguments,
        state: TrainerState,
        control: TrainerControl,
        logs: dict[str, Any] | None = None,
        **kwargs: Any,
    ) -> None:
        logs = logs or {}
        if self._tap is None and "loss" in logs:
            self._observe(state.global_step, logs["loss"], logs.get("grad_norm"))
            self._enforce(control)
        if "eval_loss" in logs:
            self._report(LossWatch("evaluation loss").observe(state.global_step, logs["eval_loss"]))

    def on_train_end(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **kwargs: Any
    ) -> None:
        self._detach()

    def _observe(self, step: int, loss: float, gradient: float | None) -> None:
        findings = self._watch.observe(step, loss, gradient)
        self._report(findings)
        deadly = [finding for finding in findings if finding.kind != "loss_spike"]
        if not deadly and not self._watch.zero_streak:
            self._idle_steps, self._cause = 0, None
            return
        self._idle_steps += 1
        self._cause = self._cause or next(iter(deadly), None)
        if self._cause and self._idle_steps >= self.patience:
            reason = f"Nothing was learned in {self._idle_steps} steps in a row. {self._cause.message}"
            self._stop(Finding(self._cause.kind, step, reason))

    def _check_weights(self, trainer: Trainer, model: torch.nn.Module, step: int) -> None:
        (largest,) = _mean_over_ranks(trainer, _largest(_trainable(model)))
        if math.isfinite(largest):
            if self._spare and step % SPARE_EVERY == 0:
                self._spare.refresh(step)
            return
        if self._spare:
            self._spare.restore()
            outcome = f"The model is back at its weights of step {self._spare.step}."
        else:
            outcome = "Do not save this model: go back to the last checkpoint."
        message = (
            "The weights are no longer finite. Likely cause: fp16 trainable weights, or too high a learning "
            f"rate. Keep trainable weights in fp32 and lower the learning rate. {outcome}"
        )
        self._stop(Finding("non_finite", step, message))

    def _report(self, findings: list[Finding]) -> None:
        for finding in findings:
            if finding.step - self._last_seen.get(finding.kind, -math.inf) > EPISODE_GAP:
                self._record(finding)
            self._last_seen[finding.kind] = finding.step

    def _record(self, finding: Finding) -> None:
        self.findings.append(finding)
        self._warn(f"{finding.kind} at step {finding.step}: {finding.message}")

    def _stop(self, cause: Finding) -> None:
        if self.stopped_by is None:
            self.stopped_by = Finding(cause.kind, cause.step, f"Training stopped. {cause.message}")
            self._record(self.stopped_by)

    def _enforce(self, control: TrainerControl) -> None:
        if self.stopped_by is not None:
            control.should_training_stop = True
            # A new checkpoint would rotate a good one out, and an evaluation can ask for one.
            control.should_save = control.should_evaluate = False

    def _warn(self, text: str) -> None:
        if self._speaks:
            logger.warning("GuardCallback: %s", text)

    def _detach(self) -> None:
        if self._tap is not None:
            self._tap.remove()
        self._tap = self._spare = None


class _LossTap:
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


class _SpareWeights:
    """A copy in host memory, because finite gradients can still give non-finite weights."""

    def __init__(self, weights: list[torch.nn.Parameter], step: int) -> None:
        self._weights = weights
        self.refresh(step)

    def refresh(self, step: int) -> None:
        self.step = step
        self._copies = [_shard(weight).to("cpu", copy=True) for weight in self._weights]

    def restore(self) -> None:
        for weight, copy in zip(self._weights, self._copies, strict=True):
            _shard(weight).copy_(copy)


def _calling_trainer() -> Trainer | None:
    """Callbacks are handed neither the Trainer nor the unfiltered loss, but it is the one calling."""
    frame = inspect.currentframe()
    while frame is not None:
        if isinstance(caller := frame.f_locals.get("self"), Trainer):
            return caller
        frame = frame.f_back
    return None


def _precision_traps(args: TrainingArguments, model: torch.nn.Module) -> list[Finding]:
    return precision_findings(
        describe_device(args.device),
        compute="bf16" if args.bf16 else "fp16" if args.fp16 else "fp32",
        trainable={TYPE_NAMES.get(weight.dtype, "other") for weight in _trainable(model)},
        master_copy=getattr(args, "deepspeed_plugin", None) is not None,
        int8=any(weight.dtype == torch.int8 for weight in model.parameters()),
    )


def _trainable(model: torch.nn.Module) -> list[torch.nn.Parameter]:
    return [weight for weight in model.parameters() if weight.requires_grad]


def _shard(tensor: torch.Tensor) -> torch.Tensor:
    """This rank's part of a ZeRO-3 or FSDP tensor, or all of an ordinary one."""
    local = getattr(tensor, "ds_tensor", tensor).detach()
    return local.to_local() if hasattr(local, "to_local") else local


def _largest(tensors: Iterable[torch.Tensor]) -> float:
    """The largest magnitude. Unlike a sum of squares, it cannot overflow on finite numbers."""
    shards = [_shard(tensor.coalesce().values() if tensor.is_sparse else tensor) for tensor in tensors]
    return float(torch.nn.utils.get_total_norm([shard for shard in shards if shard.numel()], math.inf))


def _gradient_size(trainer: Trainer, model: torch.nn.Module) -> float:
    if not trainer.is_deepspeed_enabled:
        return _largest(weight.grad for weight in model.parameters() if weight.grad is not None)
    if trainer.accelerator.optimizer_step_was_skipped:
        return math.nan  # the engine would repeat its last norm
    return float(trainer.model_wrapped.get_global_grad_norm() or 0.0)


def _loss_scale(trainer: Trainer) -> float:
    if trainer.is_deepspeed_enabled:
        return float(getattr(trainer.model_wrapped.optimizer, "loss_scale", 1.0))
    scaler = trainer.accelerator.scaler
    return 1.0 if scaler is None else scaler.get_scale()


def _mean_over_ranks(trainer: Trainer, *values: float) -> list[float]:
    """A NaN on one rank reaches all of them, so that they decide alike."""
    return trainer.accelerator.reduce(torch.tensor(values, device=trainer.args.device), "mean").tolist()
