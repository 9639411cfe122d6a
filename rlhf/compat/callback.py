"""Guards for anyone's `transformers.Trainer`, TRL's RL trainers among them."""

import logging
import math
from typing import Any

import torch
from transformers import Trainer, TrainerCallback, TrainerControl, TrainerState, TrainingArguments

from rlhf.compat.precision import precision_findings
from rlhf.compat.rl_watch import RLWatch
from rlhf.compat.trainer_taps import (
    FigureTap,
    LossTap,
    calling_trainer,
    gradient_size,
    loss_scale,
    mean_over_ranks,
)
from rlhf.compat.trainer_weights import SpareWeights, largest_size, trainable_weights
from rlhf.core.findings import Finding, Kind
from rlhf.engine.device import describe_device
from rlhf.guards.loss_trends import SUPERVISED
from rlhf.guards.loss_watch import EPISODE_GAP, TRAINING_SPIKE_FACTOR, LossWatch
from rlhf.guards.trends import Trends
from rlhf.reports.dialects import TRL

logger = logging.getLogger(__name__)

TYPE_NAMES = {torch.float32: "fp32", torch.bfloat16: "bf16", torch.float16: "fp16"}
SPARE_BYTES = 2**29
SPARE_EVERY = 50


class GuardCallback(TrainerCallback):
    """Warns of precision traps, skips non-finite updates, and stops a dead run with its cause.

    A run is dead once its weights are not finite, or after `patience` steps in a row whose loss or
    gradients are not finite or whose loss is stuck at 0.0. An RL run is also stopped once its figures
    have shown a collapse for `patience` steps.
    """

    def __init__(self, patience: int = 8) -> None:
        if patience < 1:
            raise ValueError(f"patience must be at least 1, not {patience}")
        self.patience = patience
        self._tap: LossTap | None = None
        self._reset()

    def _reset(self) -> None:
        self.findings: list[Finding] = []
        """One for each kind and episode, the same on every rank."""
        self.stopped_by: Finding | None = None
        self.skipped_steps = 0
        self._watch = LossWatch(spike_factor=TRAINING_SPIKE_FACTOR)
        self._trends = Trends(SUPERVISED, TRL.settings)
        self._rl = RLWatch(self.patience)
        self._last_seen: dict[Kind, int] = {}
        self._idle_steps = 0
        self._cause: Finding | None = None
        self._spare: SpareWeights | None = None
        self._speaks = True

    def on_train_begin(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **kwargs: Any
    ) -> None:
        self._detach()  # a run that raised never reached on_train_end
        self._reset()
        self._speaks = state.is_world_process_zero
        trainer, model = calling_trainer(), kwargs["model"]
        for finding in _precision_traps(args, model):
            self._record(finding)
        if trainer is None:
            self._warn("no Trainer is calling, so only the logged losses are watched.")
            return
        self._tap, self._figures = LossTap(trainer), FigureTap(trainer)
        sharded = trainer.is_deepspeed_enabled or trainer.is_fsdp_enabled
        if not sharded and sum(weight.nbytes for weight in trainable_weights(model)) <= SPARE_BYTES:
            self._spare = SpareWeights(trainable_weights(model), state.global_step)

    def on_pre_optimizer_step(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **kwargs: Any
    ) -> None:
        if self._tap is None:
            return
        trainer, model = self._tap.trainer, kwargs["model"]
        loss, gradient = self._tap.take(), gradient_size(trainer, model)
        self._rl.note_step(self._figures.take() | {"loss": loss, "grad_norm": gradient})
        loss, gradient, *figures = mean_over_ranks(trainer, loss, gradient, *self._rl.take())
        self._judge_figures(state.global_step + 1, figures)
        finite = math.isfinite(loss) and math.isfinite(gradient)
        if trainer.is_deepspeed_enabled:  # it has stepped, or skipped, already
            self.skipped_steps += bool(trainer.accelerator.optimizer_step_was_skipped)
        elif not finite:
            model.zero_grad(set_to_none=True)  # optimizers leave a weight with no gradient alone
            self.skipped_steps += 1
        if math.isfinite(loss) and not finite and loss_scale(trainer) > 1:
            self._idle_steps += 1  # ordinary, for as long as the scaler has room to back off
            return
        is_measured = gradient != 0 or not trainer.is_deepspeed_enabled  # it may compute no norm
        self._observe(state.global_step + 1, loss, gradient if is_measured else None)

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
        # Not every rank need log, so under a Trainer the figures wait for the next step's exchange.
        self._rl.note_log(logs)
        if self._tap is None:
            self._judge_figures(state.global_step, self._rl.take())
            if "loss" in logs:
                self._observe(state.global_step, logs["loss"], logs.get("grad_norm"))
            self._enforce(control)
        if "eval_loss" in logs:
            self._report(LossWatch("evaluation loss").observe(state.global_step, logs["eval_loss"]))

    def on_train_end(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **kwargs: Any
    ) -> None:
        self._detach()

    def _judge_figures(self, step: int, figures: list[float]) -> None:
        findings, cause = self._rl.judge(step, figures)
        self._report(findings)
        if cause:
            self._stop(cause)

    def _observe(self, step: int, loss: float, gradient: float | None) -> None:
        # A policy's loss is 0.0 whenever its rewards are equal; `RLWatch` knows when they are not.
        if excused := self._rl.is_rl and loss == 0:
            self._watch.zero_streak = 0
        findings = self._watch.observe(step, None if excused else loss, gradient)
        self._report(findings)
        if not self._rl.is_rl:
            self._report(self._trends.observe(step, {"loss": loss, "grad_norm": gradient}))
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
        (largest,) = mean_over_ranks(trainer, largest_size(trainable_weights(model)))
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
            gap = max(EPISODE_GAP, self._rl.spacing)
            if finding.step - self._last_seen.get(finding.kind, -math.inf) > gap:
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


def _precision_traps(args: TrainingArguments, model: torch.nn.Module) -> list[Finding]:
    return precision_findings(
        describe_device(args.device),
        compute="bf16" if args.bf16 else "fp16" if args.fp16 else "fp32",
        trainable={TYPE_NAMES.get(weight.dtype, "other") for weight in trainable_weights(model)},
        master_copy=getattr(args, "deepspeed_plugin", None) is not None,
        int8=any(weight.dtype == torch.int8 for weight in model.parameters()),
    )
