"""A run that is going nowhere says so early, and `rlhf check` says so before it."""

import io
import math

import pytest
from rich.console import Console

import rlhf
from rlhf.display.tables import print_check
from rlhf.guards.stalls import Variation, step_to_have_moved_by
from tests.helpers import REWARDS, configure, function, rows

SMALL = ("generation.max_answer_tokens=12", "train.steps=21", "train.warmup_steps=10")
GRPO = ("algorithm=grpo", "group.size=4", "train.batch_size=8")
WITH_A_DEAD_PART = (
    f"reward.sum=[{{function: '{REWARDS}:kind_words'}}, {{function: '{REWARDS}:constant', name: form}}]"
)


def warned(folder, kind):
    return [(event["step"], event["message"]) for event in rows(folder, "events") if event["kind"] == kind]


@pytest.mark.parametrize("algorithm", [(), (*GRPO, "actor.lora_rank=4")], ids=["ppo", "grpo with LoRA"])
def test_too_low_a_rate_is_named_by_step_20(world, tmp_path, algorithm):
    settings = *SMALL, *algorithm, function("kind_words"), "actor.learning_rate=5e-7"
    rlhf.train(configure(world, tmp_path, *settings))
    [(step, message)] = warned(tmp_path, "not_learning")
    assert step == 20 and "Raise actor.learning_rate from 5e-07" in message
    assert not warned(tmp_path, "dead_reward")


def test_a_dead_part_is_named_while_the_rest_is_learned(world, tmp_path):
    rlhf.train(configure(world, tmp_path, *SMALL, *GRPO, WITH_A_DEAD_PART))
    [(step, message)] = warned(tmp_path, "dead_reward")
    assert step == 8 and "'form' has given 1 to all of 80 answers" in message and "kind_words" not in message
    assert not warned(tmp_path, "not_learning")


def test_the_rate_is_not_blamed_for_a_reward_that_teaches_nothing(world, tmp_path):
    only_the_reward = "reward.cutoff_penalty=0", "guards.enabled=false", "actor.learning_rate=auto"
    rlhf.train(configure(world, tmp_path, *SMALL, *GRPO, function("constant"), *only_the_reward))
    [(_, message)] = warned(tmp_path, "not_learning")
    assert "equal rewards, so no rate would help" in message and warned(tmp_path, "dead_reward")


def test_one_other_score_at_any_time_shows_a_part_to_be_alive():
    variation = Variation()
    variation.observe({"rare": [0, 0], "late": [0, 0], "dead": [2, math.nan], "silent": [math.nan] * 2})
    variation.observe({"rare": [0, 1], "late": [1, 1], "dead": [2, 2], "silent": [math.nan] * 2})
    variation.observe({"rare": [0, 0], "late": [1, 1], "dead": [2, 2], "silent": [math.nan] * 2})
    assert variation.unvaried == {"dead": 2, "silent": None}


def test_only_a_long_warm_up_puts_the_question_off():
    assert [step_to_have_moved_by(steps) for steps in (0, 10, 25, 100)] == [20, 20, 25, 50]


def test_check_shows_each_part_and_the_flat_groups(world, tmp_path):
    checked = rlhf.check(configure(world, tmp_path, *GRPO, WITH_A_DEAD_PART))
    assert checked["reward_parts"]["form"] == {"mean": 1.0, "spread": 0.0, "scored_share": 1.0}
    assert checked["reward_parts"]["kind_words"]["spread"] > 0 and checked["flat_group_share"] < 0.5
    dead = rlhf.check(configure(world, tmp_path, *GRPO, function("constant")))
    output = io.StringIO()
    for each in (checked, dead):
        print_check(each, Console(file=output, width=200))
    for shown in (
        "mean 1, spread 0",
        "'form' has given 1",
        "100% have equal rewards",
        "'constant' has given 1",
    ):
        assert shown in output.getvalue()
    assert "No findings" not in output.getvalue()
