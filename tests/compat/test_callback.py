import math
from contextlib import redirect_stderr, redirect_stdout

import pytest
import torch
from safetensors.torch import load_file
from transformers import (
    GPT2Config,
    GPT2LMHeadModel,
    Trainer,
    TrainerCallback,
    TrainerControl,
    TrainerState,
    TrainingArguments,
)

import rlhf
from rlhf.reports.diagnose import diagnose

ROWS = [{"input_ids": [1, 2, 3, 4, 5, 6], "labels": [1, 2, 3, 4, 5, 6]}] * 64


class FaultyTrainer(Trainer):
    """Applies `fault(step, loss)` where no hook on the model could see it."""

    fault = None

    def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
        result = super().compute_loss(model, inputs, return_outputs, num_items_in_batch)
        if self.fault is None or return_outputs:
            return result
        return self.fault(self.state.global_step + 1, result)


class PoisonWeights(TrainerCallback):
    def on_optimizer_step(self, args, state, control, model, **kwargs):
        if state.global_step + 1 == 6:
            model.transformer.wte.weight.data[0, 0] = math.inf


def build(folder, fault=None, dtype=torch.float32, callbacks=(), **settings):
    torch.manual_seed(0)
    sizes = {"vocab_size": 8, "n_positions": 8, "n_embd": 16, "n_layer": 1, "n_head": 2}
    dropout = {"resid_pdrop": 0.0, "embd_pdrop": 0.0, "attn_pdrop": 0.0}
    model = GPT2LMHeadModel(GPT2Config(**sizes, **dropout, bos_token_id=0, eos_token_id=0)).to(dtype)
    defaults = {"max_steps": 30, "learning_rate": 1e-3, "save_strategy": "no", "logging_steps": 500}
    args = TrainingArguments(
        str(folder),
        per_device_train_batch_size=2,
        use_cpu=True,
        report_to="none",
        **defaults | {"disable_tqdm": True} | settings,
    )
    guard = rlhf.GuardCallback()
    trainer = FaultyTrainer(
        model, args, train_dataset=ROWS, eval_dataset=ROWS[:2], callbacks=[guard, *callbacks]
    )
    trainer.fault = fault
    return trainer, guard


def train(folder, *args, **settings):
    trainer, guard = build(folder, *args, **settings)
    trainer.train()
    return trainer, guard


def seen(guard):
    return [(finding.kind, finding.step) for finding in guard.findings]


def finite(tensors):
    return all(tensor.isfinite().all() for tensor in tensors)


def with_nan_gradient(loss):
    loss.register_hook(lambda gradient: gradient * math.nan)
    return loss


def test_a_loss_that_falls_near_zero_is_left_alone(tmp_path):
    settings = {"max_steps": 120, "learning_rate": 0.03, "logging_steps": 1}
    trainer, guard = train(tmp_path, **settings)
    unguarded, other = build(tmp_path, **settings)
    unguarded.remove_callback(other)
    unguarded.train()

    assert trainer.state.log_history[-2]["loss"] < 1e-3
    assert (guard.findings, guard.stopped_by, guard.skipped_steps) == ([], None, 0)
    assert trainer.state.log_history[:-1] == unguarded.state.log_history[:-1]
    assert all(map(torch.equal, trainer.model.parameters(), unguarded.model.parameters()))


def test_fp16_weights_are_named_first_and_never_saved_ruined(tmp_path, caplog):
    trainer, guard = train(tmp_path, dtype=torch.float16, optim="adamw_torch", save_strategy="epoch")
    assert seen(guard) == [("precision", 0), ("non_finite", 1)]
    assert "no fp32 master copy" in caplog.text
    assert finite(trainer.model.parameters())
    assert list(tmp_path.glob("checkpoint-*")) == []


@pytest.mark.parametrize("logging_steps", [1, 500])
def test_a_loss_stuck_at_zero_stops_the_run(tmp_path, logging_steps):
    trainer, guard = train(tmp_path, lambda step, loss: loss * (step < 5), logging_steps=logging_steps)
    assert seen(guard) == [("zero_loss", 6), ("zero_loss", 12)]
    assert trainer.state.global_step == 12
    assert "exactly 0.0" in guard.stopped_by.message


@pytest.mark.parametrize("hidden", [True, False])
@pytest.mark.parametrize("accumulation", [1, 3])
def test_a_nan_loss_is_seen_through_the_filter(tmp_path, hidden, accumulation):
    trainer, guard = train(
        tmp_path,
        lambda step, loss: loss * math.nan if step >= 5 else loss,
        logging_nan_inf_filter=hidden,
        gradient_accumulation_steps=accumulation,
    )
    assert seen(guard) == [("non_finite", 5), ("non_finite", 12)]
    assert "The loss is nan" in guard.stopped_by.message
    assert finite(trainer.model.parameters())


@pytest.mark.parametrize("max_grad_norm", [0.0, 1.0])
def test_nan_gradients_change_no_weight(tmp_path, max_grad_norm):
    trainer, guard = build(
        tmp_path, lambda step, loss: with_nan_gradient(loss), max_grad_norm=max_grad_norm, weight_decay=0.1
    )
    before = [weight.detach().clone() for weight in trainer.model.parameters()]
    trainer.train()
    assert (trainer.state.global_step, guard.skipped_steps) == (8, 8)
    assert "gradient" in guard.stopped_by.message
    assert all(map(torch.equal, before, trainer.model.parameters()))


def test_an_intermittent_nan_is_skipped_and_training_goes_on(tmp_path):
    trainer, guard = train(tmp_path, lambda step, loss: loss * math.nan if step % 4 == 0 else loss)
    assert seen(guard) == [("non_finite", 4)]
    assert (trainer.state.global_step, guard.skipped_steps, guard.stopped_by) == (30, 7, None)
    assert finite(trainer.model.parameters())


def test_a_spike_only_warns(tmp_path):
    trainer, guard = train(tmp_path, lambda step, loss: loss * 1e4 if step == 9 else loss)
    assert seen(guard) == [("loss_spike", 9)]
    assert trainer.state.global_step == 30


def test_ruined_weights_do_not_replace_the_good_checkpoint(tmp_path):
    saving = {"save_strategy": "steps", "save_steps": 3, "save_total_limit": 1}
    _, guard = train(tmp_path, callbacks=[PoisonWeights()], **saving)
    assert seen(guard) == [("non_finite", 6)]
    assert [path.name for path in tmp_path.glob("checkpoint-*")] == ["checkpoint-3"]
    assert finite(load_file(tmp_path / "checkpoint-3" / "model.safetensors").values())


def with_scaler(trainer, scale):
    """Accelerate makes a scaler only on an accelerator, but a real one runs on a CPU."""
    trainer.accelerator.scaler = torch.amp.GradScaler("cpu", init_scale=scale)
    trainer.accelerator.native_amp = True
    trainer.accelerator.unscale_gradients = lambda: trainer.accelerator.scaler.unscale_(
        trainer.optimizer.optimizer
    )
    trainer.accelerator.prepare_model = lambda model, **kwargs: model


def test_a_scaler_finding_its_scale_raises_no_alarm(tmp_path):
    trainer, guard = build(tmp_path, lambda step, loss: loss.half().float())
    with_scaler(trainer, 2.0**27)
    trainer.train()
    assert trainer.accelerator.scaler.get_scale() == 2.0**15
    assert (guard.findings, guard.skipped_steps, trainer.state.global_step) == ([], 12, 30)


def test_overflow_that_no_scale_cures_stops_the_run(tmp_path):
    trainer, guard = build(tmp_path, lambda step, loss: with_nan_gradient(loss))
    with_scaler(trainer, 2.0**16)
    trainer.train()
    assert (guard.stopped_by.kind, trainer.state.global_step) == ("non_finite", 17)


def test_a_nan_evaluation_loss_is_reported(tmp_path):
    trainer, guard = train(tmp_path, max_steps=2)
    trainer.model.transformer.ln_f.weight.data.fill_(math.nan)
    trainer.evaluate()
    assert "The evaluation loss is nan" in guard.findings[0].message


def test_the_next_run_starts_afresh(tmp_path):
    trainer, guard = train(tmp_path, lambda step, loss: loss * math.nan)
    trainer.fault = None
    trainer.train()
    assert (guard.findings, trainer.state.global_step) == ([], 30)
    assert trainer.training_step.__func__ is Trainer.training_step


def test_another_loop_is_judged_by_its_logs():
    guard, control = rlhf.GuardCallback(patience=3), TrainerControl()
    for step, loss in enumerate([2.0, 0.0, 0.0, 0.0], 1):
        guard.on_log(None, TrainerState(global_step=step), control, logs={"loss": loss})
    assert control.should_training_stop
    assert guard.stopped_by.kind == "zero_loss"


def test_the_report_reads_what_an_unguarded_trainer_leaves(tmp_path):
    settings = {"logging_steps": 5, "save_strategy": "epoch", "disable_tqdm": False}
    trainer, guard = build(tmp_path, lambda step, loss: loss * math.nan if step > 10 else loss, **settings)
    trainer.remove_callback(guard)
    with (tmp_path / "out.log").open("w") as file, redirect_stdout(file), redirect_stderr(file):
        trainer.train()
    for path in (tmp_path / "out.log", tmp_path):
        assert seen(diagnose(path)) == [("non_finite", 15), ("zero_loss", 15)]
