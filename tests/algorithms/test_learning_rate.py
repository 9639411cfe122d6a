"""`actor.learning_rate: auto`, and the defaults that a run keeps."""

import math
import shutil
from itertools import pairwise
from random import Random
from statistics import geometric_mean

import pytest

import rlhf
from rlhf.algorithms.rate import TARGET, RateController
from rlhf.config import load_config
from rlhf.loop.schedule import learning_rate_factor
from tests.helpers import configure, function, rows, weight_gap

AUTO = ("actor.learning_rate=auto", function("kind_words"), "generation.max_answer_tokens=16")
GRPO = ("algorithm=grpo", "group.size=4")


@pytest.mark.parametrize("fitting", [3e-7, 1e-5, 2e-3])
@pytest.mark.parametrize("factor", [1.0, 0.25])
def test_the_controller_finds_the_rate_whatever_a_schedule_or_a_guard_multiplies_it_by(fitting, factor):
    controller, random, rates = RateController(), Random(0), []
    for _ in range(40):
        rates.append(rate := controller.present(is_lora=False))
        noise = random.lognormvariate(-0.125, 0.5)
        controller.observe(TARGET * (rate * factor / fitting) ** 2 * noise, 0.0, rate, factor)
    assert all(fitting / 1.5 < rate < 1.5 * fitting for rate in rates[8:])
    assert all(later <= 4 * earlier for earlier, later in pairwise(rates))


@pytest.mark.parametrize("rounding", [1e-4, 3e-3, 0.3])
def test_rounding_in_16_bits_is_not_taken_for_a_step(rounding):
    controller, random, fitting = RateController(), Random(0), 3e-4
    for step in range(1, 21):
        rate, factor = controller.present(is_lora=False), min(1, step / 10)
        real = max(TARGET, rounding) * (rate * factor / fitting) ** 2
        controller.observe(real + random.uniform(-0.4, 0.4) * rounding, rounding, rate, factor)
    assert controller.rate > (fitting / 2 if rounding < TARGET else 1e-5) and controller.rate < 2 * fitting


def test_auto_arrives_in_bf16_as_it_does_in_fp32(world, tmp_path):
    for dtype in ("fp32", "bf16"):
        settings = "train.steps=14", "train.warmup_steps=10", f"train.dtype={dtype}"
        rlhf.train(configure(world, tmp_path / dtype, *AUTO, *settings))
    exact, rounded = (rows(tmp_path / dtype)[-1]["learning_rate"] for dtype in ("fp32", "bf16"))
    assert exact / 3 < rounded < 3 * exact


def test_the_rate_waits_for_a_reward_that_is_not_yet_earned(world, tmp_path):
    settings = function("constant"), "reward.cutoff_penalty=0", "guards.enabled=false", "train.steps=5"
    rlhf.train(configure(world, tmp_path, *AUTO, *settings))
    assert {row["learning_rate"] for row in rows(tmp_path)} == {1e-6}


def test_the_rate_stays_finite_if_nothing_moves_or_a_measurement_fails():
    controller = RateController()
    for step_kl in [0.0, -1e-9, math.nan, math.inf] * 50:
        controller.observe(step_kl, 0.0, controller.present(is_lora=True), 1.0)
    assert controller.present(is_lora=True) == 1e-2


@pytest.mark.parametrize(
    "settings", [(), (*GRPO, "actor.lora_rank=4"), (*GRPO, "ppo.epochs=2", "ppo.minibatches=2")], ids=str
)
def test_auto_finds_a_rate_that_moves_the_policy_as_far_as_is_wanted(world, tmp_path, settings):
    length = "train.steps=12", "train.batch_size=16", "train.schedule=constant"
    rlhf.train(configure(world, tmp_path, *AUTO, *length, *settings))
    first, *_ = steps = rows(tmp_path)
    assert first["step_kl"] < TARGET / 30 and steps[-1]["learning_rate"] > 10 * first["learning_rate"]
    assert TARGET / 3 < geometric_mean(row["step_kl"] for row in steps[4:]) < 3 * TARGET


def test_a_resumed_run_goes_on_with_the_rate_that_it_had_found(world, tmp_path):
    settings = *AUTO, "train.steps=6", "checkpoint.every=4"
    whole = rlhf.train(configure(world, tmp_path / "whole", *settings)).output_dir
    resumed = shutil.copytree(whole, tmp_path / "resumed")
    shutil.rmtree(resumed / "checkpoints" / "step-000006")
    rlhf.train(configure(world, resumed, *settings), resume=True)
    assert rows(resumed) == rows(whole) and weight_gap(resumed / "actor", whole / "actor") == 0


def test_the_defaults_follow_the_algorithm_and_leave_what_is_set():
    def chosen(**settings):
        needed = {"actor": {"model": "a"}, "reward": {"model": "r"}, "data": {"path": "d"}}
        config = rlhf.Config(**needed | settings)
        train = config.train
        return train.batch_size, train.warmup_steps, train.schedule

    assert chosen() == (8, 10, "constant_with_warmup")
    assert chosen(algorithm="grpo", train={"steps": 90}) == (32, 3, "warmup_stable_decay")
    assert chosen(task="sft") == (8, 10, "constant_with_warmup")
    own = {"batch_size": 8, "warmup_steps": 10, "schedule": "constant_with_warmup"}
    assert chosen(algorithm="rloo", train=own) == tuple(own.values())


@pytest.mark.parametrize(("dtype", "rate"), [("fp32", "auto"), ("bf16", None)])
def test_auto_is_the_default_rate_in_fp32(world, tmp_path, dtype, rate):
    settings = function("kind_words"), "actor.learning_rate=null", f"train.dtype={dtype}", "train.steps=1"
    rlhf.train(configure(world, tmp_path, *settings))
    assert load_config(tmp_path / "config.yaml").actor.learning_rate == rate


def test_a_run_keeps_the_defaults_that_it_began_with(world, tmp_path):
    def config(steps):
        given = configure(world, tmp_path, *GRPO, function("kind_words"), "train.stop_after=1", short=False)
        small = "guards.probe_answers=8", "eval.answers=0", f"train.steps={steps}"
        return {"config": given, "overrides": small}

    rlhf.train(**config(60))
    rlhf.train(**config(300), resume=True)
    assert load_config(tmp_path / "config.yaml").train.warmup_steps == 2


def test_the_default_schedule_holds_the_rate_and_then_lowers_it_without_wasting_a_step():
    factors = [learning_rate_factor("warmup_stable_decay", step, 2, 12) for step in range(1, 13)]
    assert factors == pytest.approx([0.5, *[1.0] * 8, 0.75, 0.5, 0.25])
