import json
import math
import sys

import pytest
from transformers import TrainerControl, TrainerState

import rlhf
from tests.compat.rl_trainer import figures, train_rl
from tests.compat.test_callback import seen
from tests.helpers import run


def no_loss(step, loss):
    return loss * 0


@pytest.mark.parametrize(
    ("changed", "kind"),
    [
        ({"reward": 0.0}, "reward_collapse"),
        ({"entropy": 4.0}, "entropy_explosion"),
        ({"completions/clipped_ratio": 1.0}, "no_stop"),
        ({"completions/mean_length": 2.0}, "eos_collapse"),
    ],
)
def test_a_collapse_stops_the_run_with_its_cause(tmp_path, changed, kind):
    trainer, guard = train_rl(tmp_path, lambda step: figures(step, **changed))
    assert seen(guard) == [(kind, 24), (kind, 31)]
    assert trainer.state.global_step == 31
    assert "Likely cause" in guard.stopped_by.message


@pytest.mark.parametrize(("listed", "logging_steps", "stop"), [(True, 1, 31), (True, 3, 31), (False, 2, 37)])
def test_figures_are_seen_however_often_they_are_logged(tmp_path, listed, logging_steps, stop):
    settings = {"listed": listed, "logging_steps": logging_steps}
    trainer, guard = train_rl(tmp_path, lambda step: figures(step, reward=0.0), **settings)
    assert (guard.stopped_by.kind, trainer.state.global_step) == ("reward_collapse", stop)


@pytest.mark.parametrize(
    "script",
    [
        lambda step: figures(step, entropy=0.02),
        lambda step: figures(step, reward=0.0) if step < 26 else figures(step),
        lambda step: figures(step, since=0, **{"completions/clipped_ratio": 1.0}),
    ],
    ids=["falling entropy", "a dip that passes", "cut off from the start"],
)
def test_a_run_that_may_yet_learn_goes_on(tmp_path, script):
    trainer, guard = train_rl(tmp_path, script)
    assert (guard.stopped_by, trainer.state.global_step) == (None, 50)


@pytest.mark.parametrize("listed", [True, False])
def test_no_loss_under_equal_rewards_is_not_the_fp16_fault(tmp_path, listed):
    solved = {"reward": 1.0, "reward_std": 0.0, "frac_reward_zero_std": 1.0}
    trainer, guard = train_rl(tmp_path, lambda step: solved, no_loss, listed, logging_steps=1)
    assert ([finding.kind for finding in guard.findings], trainer.state.global_step) == (["no_signal"], 50)
    assert "solved" in guard.findings[0].message


def test_no_loss_under_unequal_rewards_stops_the_run(tmp_path):
    _, guard = train_rl(tmp_path, figures, no_loss)
    assert seen(guard) == [("zero_loss", 8), ("zero_loss", 15)]


def test_another_loop_is_judged_by_its_logged_figures():
    guard, control = rlhf.GuardCallback(), TrainerControl()
    for row in range(1, 26):
        logs = figures(row, reward=0.0) | {"loss": 0.0, "grad_norm": 0.5, "kl": None}
        guard.on_log(None, TrainerState(global_step=50 * row), control, logs=logs)
    assert control.should_training_stop
    assert seen(guard) == [("reward_collapse", 1200), ("reward_collapse", 1250)]


def test_two_ranks_decide_alike_whatever_each_sees(tmp_path):
    launcher = (sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", "--local-addr=127.0.0.1")
    meeting = ("--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0")
    done = run(*launcher, *meeting, "-m", "tests.compat.rl_trainer", tmp_path)
    assert done.returncode == 0, done.stderr[-4000:]
    first, second = (json.loads((tmp_path / f"rank{rank}.json").read_text()) for rank in (0, 1))
    assert first == second
    assert first.pop("ranks") == 2
    assert all(math.isfinite(outcome["weights"]) for outcome in first.values())
    assert {name: (outcome["steps"], outcome["seen"][-1:]) for name, outcome in first.items()} == {
        "sound": (50, []),
        "collapsing": (31, [["entropy_explosion", 31]]),
        "logged_by_one": (32, [["reward_collapse", 32]]),
        "broken": (12, [["non_finite", 12]]),
    }
