"""GRPO and RLOO in whole runs."""

import json
import shutil
from statistics import fmean, stdev

import pytest
import torch

import rlhf
from rlhf.config.unused import unused_settings
from rlhf.guards.policy import GuardState
from rlhf.loop.observer import Observer
from rlhf.loop.task import StepPlan
from rlhf.models.memory import estimate_memory
from rlhf.tasks.check import check
from tests.helpers import (
    configure,
    decisions,
    function,
    rows,
    ruin_a_weight,
    train_with,
    trainer_for,
    weight_gap,
)

GRPO = ("algorithm=grpo", "group.size=4", "train.batch_size=8", "generation.max_answer_tokens=24")
REDRAWN = (*GRPO, "group.size=2", "group.redraws=2", function("one_in_three"), "reward.cutoff_penalty=0")
NO_KL = ("kl.coefficient=0", "generation.min_answer_tokens=0")


@pytest.mark.parametrize("algorithm", ["grpo", "rloo"])
def test_a_run_answers_each_prompt_several_times_and_has_no_critic(world, tmp_path, algorithm):
    settings = (*GRPO, f"algorithm={algorithm}", "log.samples=8", "critic.model=no/such-model")
    result = rlhf.train(configure(world, tmp_path / "run", *settings))
    folder = result.output_dir
    assert result.status == "completed" and weight_gap(folder / "actor", world / "actor") > 1e-4
    prompts = [sample["prompt"] for sample in rows(folder, "samples")]
    assert prompts == [prompt for prompt in prompts[::4] for _ in range(4)] and len(set(prompts)) == 6
    first = rows(folder)[0]
    assert first["flat_group_share"] == 0 and abs(first["kl"]) < 1e-4 and first["logprob_mismatch"] < 1e-4
    assert not [name for row in rows(folder) for name in row if "critic" in name]
    assert not (folder / "critic").exists()
    manifest = json.loads((folder / "checkpoints" / "step-000003" / "manifest.json").read_text())
    assert manifest["content"]["updates"] == {"actor": 3}


@pytest.mark.parametrize(
    "settings", [REDRAWN, (*GRPO, "algorithm=rloo", "actor.lora_rank=4", "ppo.epochs=2")]
)
def test_a_resumed_run_ends_on_the_same_weights(world, tmp_path, settings):
    whole = rlhf.train(configure(world, tmp_path / "whole", *settings, "checkpoint.every=2")).output_dir
    resumed = shutil.copytree(whole, tmp_path / "resumed")
    shutil.rmtree(resumed / "checkpoints" / "step-000003")
    rlhf.train(configure(world, resumed, *settings, "checkpoint.every=2"), resume=True)
    assert rows(resumed) == rows(whole)
    assert weight_gap(resumed / "actor", whole / "actor") == 0
    assert rows(whole)[-1].get("replaced_group_share") != 0


def test_a_resume_under_another_algorithm_or_group_size_is_refused(world, tmp_path):
    rlhf.train(configure(world, tmp_path / "run", *GRPO, "train.steps=1"))
    for change, message in (
        ("algorithm=ppo", "algorithm changed from 'grpo' to 'ppo'"),
        ("algorithm=rloo", "algorithm changed from 'grpo' to 'rloo'"),
        ("group.size=2", "group.size changed from 4 to 2"),
    ):
        with pytest.raises(rlhf.InputError, match=message):
            rlhf.train(configure(world, tmp_path / "run", *GRPO, change), resume=True)


def test_a_released_checkpoint_is_ppo(world, tmp_path, request):
    folder = shutil.copytree(request.config.rootpath / "tests/release/stored/lora", tmp_path / "run")
    with pytest.raises(rlhf.InputError, match="algorithm changed from 'ppo' to 'grpo'"):
        rlhf.train(configure(world, folder, *GRPO), resume=True)


def test_a_ruined_actor_is_rolled_back(world, tmp_path):
    config = configure(world, tmp_path / "run", *GRPO, "train.steps=7", "checkpoint.every=2")
    result = train_with(config, lambda trainer, step: step == 3 and ruin_a_weight(trainer.task.actor))
    assert ("non_finite", "rollback") in decisions(result.output_dir)
    assert result.status == "completed" and rows(result.output_dir)[-1]["applied"]


def test_equal_rewards_leave_the_weights_alone_and_redraws_are_bounded(world, tmp_path):
    batches = []

    def equal(completions):
        batches.append(tuple(completions))
        return [0.1] * len(completions)

    config = configure(world, tmp_path / "run", *REDRAWN, *NO_KL, "guards.enabled=false", "train.steps=1")
    config.reward.function = equal
    folder = train_with(config, lambda *_: batches.clear()).output_dir
    (row,) = rows(folder)
    assert len(batches) == len(set(batches)) == 3
    assert (row["flat_group_share"], row["replaced_group_share"]) == (1, 0)
    assert weight_gap(folder / "actor", world / "actor") == 0


def test_a_few_flat_groups_stand_for_all_and_the_expected_loss_stays(world, tmp_path):
    other = rlhf.train(configure(world, tmp_path / "other", *GRPO, "actor.learning_rate=1e-3")).output_dir
    settings = *GRPO, "group.kl_in=loss", f"reference.model={other / 'actor'}", "actor.learning_rate=0"
    sizes = "generation.max_answer_tokens=4", "train.batch_size=16"
    trainer = trainer_for(configure(world, tmp_path / "run", *settings, *sizes))
    trainer.recorder.close()
    task, rollout = trainer.task, trainer.task.roll_out(0)

    def loss(step):
        updates = task.updater.update(rollout, [0.0] * 16, 0.1, StepPlan(step, 0, 1.0, 0))
        return updates.mean("actor_loss")

    thinned = [loss(step) for step in range(1, 151)]
    task.config.group.flat_share = 1.0
    assert abs(fmean(thinned) - loss(1)) < 3 * stdev(thinned) / 150**0.5 < loss(1) / 3
    assert 0.2 < thinned.count(0.0) / 150 < 0.45  # all four groups are left out 0.75 ** 4 of the time


def test_redraws_change_what_is_learned_but_not_what_is_logged(world, tmp_path):
    plain, redrawn = (
        rlhf.train(configure(world, tmp_path / f"run{n}", *REDRAWN, f"group.redraws={n}", "train.steps=1"))
        for n in (0, 2)
    )
    (before,), (after,) = rows(plain.output_dir), rows(redrawn.output_dir)
    assert 0 < after["replaced_group_share"] <= after["flat_group_share"] == before["flat_group_share"]
    assert after["reward"] == before["reward"] and after["logprob_mismatch"] < 1e-4
    assert weight_gap(plain.output_dir / "actor", redrawn.output_dir / "actor") > 1e-5


@pytest.mark.parametrize(
    ("change", "tightness", "needed"),
    [
        ("seed=0", 0, False),
        ("kl.coefficient=0.1", 0, True),
        ("generation.min_answer_tokens=2", 0, True),
        ("seed=0", 1, True),
    ],
)
def test_a_step_asks_the_reference_only_for_a_kl_or_a_floor(world, tmp_path, change, tightness, needed):
    trainer, passes = trainer_for(configure(world, tmp_path / "run", *GRPO, *NO_KL, change)), []
    trainer.supervisor.state = GuardState(tightness=tightness)
    trainer.task.parts.sampler.reference.module.register_forward_hook(lambda *_: passes.append(1))
    row = trainer._take_step().row
    trainer.recorder.close()
    assert row["applied"] and bool(passes) == needed == (row["kl"] is not None)


def test_a_pass_over_the_data_gives_each_prompt_one_group(world, tmp_path):
    (tmp_path / "prompts.txt").write_text("\n".join(f"How do I fix my {thing}?" for thing in "abcdef"))
    data = (
        f"data.path={tmp_path / 'prompts.txt'}",
        "data.held_out=0",
        "train.data_passes=1",
        "log.samples=8",
    )
    result = rlhf.train(configure(world, tmp_path / "run", *GRPO, *data))
    assert result.steps == 3 and len({sample["prompt"] for sample in rows(result.output_dir, "samples")}) == 6


def test_check_and_the_estimate_count_no_critic(world, tmp_path):
    ppo, grpo = (configure(world, tmp_path, *GRPO, f"algorithm={name}") for name in ("ppo", "grpo"))
    both, alone = (estimate_memory(config, torch.float32, "cpu", 1, 16) for config in (ppo, grpo))
    for part in ("optimizer_gb", "checkpoint_gb", "export_gb"):
        assert getattr(alone, part) == pytest.approx(getattr(both, part) / 2), part
    checked = check(grpo, Observer())["estimate"]
    assert checked["checkpoint_gb"] == alone.checkpoint_gb and checked["step_seconds"] > 0


@pytest.mark.parametrize(
    ("setting", "message"),
    [
        ("train.batch_size=10", "10 do not divide into groups of 4.*such as 12"),
        ("group.size=1", "group.size.*greater than or equal to 2"),
        ("num_generations=8", "did you mean 'group.size'"),
        ("train.num_generations=8", "did you mean 'group.size'"),
        ("group.beta=0.04", "did you mean 'kl.coefficient'"),
    ],
)
def test_a_slip_in_the_config_names_its_fix(tmp_path, setting, message):
    with pytest.raises(rlhf.InputError, match=message):
        configure(tmp_path, tmp_path, *GRPO, setting)


def test_settings_of_another_algorithm_are_named(tmp_path):
    settings = ("group.size=4", "ppo.gamma=0.9", "ppo.clip=0.1", "critic.zero_stage=2", "actor.lora_rank=4")
    assert unused_settings(configure(tmp_path, tmp_path, *settings)) == ["group.size"]
    unused = unused_settings(configure(tmp_path, tmp_path, *settings, "algorithm=rloo"))
    assert unused == ["critic.zero_stage", "ppo.gamma"]
