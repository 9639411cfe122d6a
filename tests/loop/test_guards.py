"""The guards in real runs. `benchmarks/soundness` has more scenarios and seeds."""

import math

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import rlhf
from benchmarks.measuring import sample_plainly
from rlhf.toy import tiny
from rlhf.toy.dialogues import prompts
from tests import reward_functions
from tests.helpers import configure, decisions, function, rows, ruin_a_weight, train_with, weight_gap

PRESSURE = (
    "actor.learning_rate=1e-3",
    "train.warmup_steps=10",
    "kl.coefficient=0.01",
    "kl.target=null",
    "guards.probe_answers=64",
)


def exports_a_healthy_actor(world, folder):
    actor, reference = (sample_plainly(f / "actor", prompts()[::3], 48) for f in (folder, world))
    return actor.healthy_beside(reference)


def retrained(world, folder, answers):
    model, tokenizer = (
        AutoModelForCausalLM.from_pretrained(world / "actor"),
        AutoTokenizer.from_pretrained(world / "actor"),
    )
    texts = tokenizer([prompt + answer for prompt in prompts()[::50] for answer in answers])["input_ids"]
    tiny.fine_tune(model, lambda: texts, steps=100)
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return f"actor.model={folder}"


@pytest.mark.parametrize("floor", [0, 4, 8])
def test_a_reward_for_silence_is_named_and_the_export_stays_healthy(world, tmp_path, floor):
    settings = (
        function("silence"),
        *PRESSURE,
        "actor.learning_rate=5e-4",  # at 1e-3 the KL may blow up before the answers have shrunk
        f"generation.min_answer_tokens={floor}",
        "train.steps=60",
        "guards.max_rollbacks=0",
        "checkpoint.every=4",  # so that a trained state is found sound before the fault
    )
    result = rlhf.train(configure(world, tmp_path, *settings))
    found = {kind for kind, _ in decisions(tmp_path)}
    # The answers lose their sense as they shrink, and either may be seen first.
    assert "reward_prefers_degenerate" in found and found & {"eos_collapse", "gibberish"}
    assert result.exit_code == (3 if "stop" in {action for _, action in decisions(tmp_path)} else 0)
    assert result.exported_step > 0 and weight_gap(tmp_path / "actor", world / "actor") > 1e-4
    assert exports_a_healthy_actor(world, tmp_path)


def test_guards_escalate_from_a_warning_to_a_stop(world, tmp_path):
    config = configure(
        world, tmp_path, *PRESSURE, "train.steps=200", "guards.max_rollbacks=1", "checkpoint.every=500"
    )

    def silence(trainer, step):  # no reward can cure this actor, once its weights have moved
        if step == 1:
            ending = 30.0 * trainer.task.parts.sampler.vocabulary.is_end
            head = trainer.task.actor.module.transformer.lm_head
            start = head.weight.clone()
            head.register_forward_hook(lambda *call: call[-1] + ending * (head.weight != start).any())

    result = train_with(config, silence)
    actions = [action for kind, action in decisions(tmp_path) if kind == "eos_collapse"]
    assert actions == ["warn", "tighten", "tighten", "rollback", "warn", "tighten", "stop"]
    assert (result.status, result.exit_code, result.exported_step) == ("stopped", 3, 0)
    assert weight_gap(tmp_path / "actor", world / "actor") == 0
    assert "kl.coefficient" in result.message


def test_a_wild_learning_rate_is_rolled_back_and_lowered(world, tmp_path):
    rlhf.train(
        configure(world, tmp_path, "actor.learning_rate=0.09", "train.steps=25", "guards.probe_answers=32")
    )
    assert ("kl_blowup", "rollback") in decisions(tmp_path)
    assert rows(tmp_path)[-1]["learning_rate"] <= 0.09 / 10
    assert exports_a_healthy_actor(world, tmp_path)


def test_a_diverging_critic_is_rolled_back(world, tmp_path):
    def inflate(trainer, step):
        if step == 2:
            trainer.task.learners["critic"].write("head.bias", "weight", torch.tensor([1e3]))

    assert train_with(configure(world, tmp_path, "train.steps=9"), inflate).status == "completed"
    assert ("critic_divergence", "rollback") in decisions(tmp_path)
    assert rows(tmp_path)[-1]["critic_loss"] < 2


def test_an_inf_in_the_weights_is_undone_also_across_a_resume(world, tmp_path):
    settings = ("train.steps=10", "checkpoint.every=3", "actor.ema=true")

    def ruin(trainer, step):
        if step == 5:
            ruin_a_weight(trainer.task.learners["actor"])

    assert train_with(configure(world, tmp_path / "straight", *settings), ruin).exit_code == 0
    rlhf.train(configure(world, tmp_path / "resumed", *settings, "train.steps=4"))
    train_with(configure(world, tmp_path / "resumed", *settings), ruin, resume=True)
    events = rows(tmp_path / "resumed", "events")
    assert [event["action"] for event in events] == ["skip", "skip", "warn", "rollback"]
    assert "logits of the actor" in events[0]["message"] and "step 3" in events[-1]["message"]
    assert rows(tmp_path / "resumed") == rows(tmp_path / "straight")
    assert weight_gap(tmp_path / "resumed" / "actor_ema", tmp_path / "straight" / "actor_ema") == 0


def test_a_rollback_past_a_damaged_checkpoint_names_the_one_it_restored(world, tmp_path):
    def ruin(trainer, step):
        if step == 3:
            (tmp_path / "checkpoints" / "step-000002" / "manifest.json").write_text("{")
            ruin_a_weight(trainer.task.learners["actor"])

    result = train_with(configure(world, tmp_path, "train.steps=6", "checkpoint.every=2"), ruin)
    (rollback,) = (event for event in result.events if event.action == "rollback")
    assert rollback.message.endswith("step 2. The rest of the state is from the checkpoint of step 0.")


def test_damage_in_the_last_step_is_caught_before_the_export(world, tmp_path):
    config = configure(world, tmp_path, "checkpoint.every=2")
    result = train_with(
        config, lambda trainer, step: step == 3 and ruin_a_weight(trainer.task.learners["critic"])
    )
    assert (result.status, result.exported_step) == ("stopped", 2)
    assert "critic's transformer.decoder.layers.0.fc1.weight" in result.message


def test_a_nan_gradient_is_named_and_skips_both_models(world, tmp_path):
    def spoil(trainer, step):
        if step == 1:
            trainer.task.learners["critic"].module.head.bias.register_hook(
                lambda gradient: gradient * math.nan
            )

    result = train_with(configure(world, tmp_path, "train.steps=2", "guards.enabled=false"), spoil)
    assert "gradient of the critic's head.bias" in result.events[0].message
    assert result.exit_code == 3
    assert weight_gap(tmp_path / "actor", world / "actor") == 0


@pytest.mark.parametrize("bad", [math.nan, math.inf, None])
def test_a_stray_non_finite_reward_costs_one_answer(world, tmp_path, bad):
    config = configure(world, tmp_path)
    config.reward.model, config.reward.function = (
        None,
        lambda completions: [bad, *reward_functions.kind_words(completions)[1:]],
    )
    assert rlhf.train(config).exit_code == 0
    assert all(row["applied"] and row["reward"] > 0 for row in rows(tmp_path))
    assert "1 of 8 answers" in rows(tmp_path, "events")[0]["message"]


def test_a_reward_that_is_never_finite_stops_the_run(world, tmp_path):
    config = configure(world, tmp_path, "train.steps=100", "train.batch_size=1")
    config.reward.model, config.reward.function = None, lambda completions: [math.nan] * len(completions)
    result = rlhf.train(config)
    assert (result.exit_code, result.steps) == (3, 25)


@pytest.mark.parametrize("floor", ["0", "4", "null"])
def test_an_actor_that_is_empty_from_the_start_is_no_success(world, tmp_path, floor):
    silent = retrained(world, tmp_path / "silent", ["<|endoftext|>"])
    result = rlhf.train(
        configure(
            world,
            tmp_path / "run",
            silent,
            f"generation.min_answer_tokens={floor}",
            "actor.learning_rate=1e-5",
        )
    )
    assert (result.exit_code, result.steps, result.exported_step) == (3, 0, None)
    assert f"the starting model '{tmp_path / 'silent'}'" in result.message
    assert decisions(tmp_path / "run")[-1] == ("eos_collapse", "stop")
    assert not (tmp_path / "run" / "actor").exists() and not (tmp_path / "run" / "checkpoints").exists()


def test_a_poor_start_is_named_before_step_one_and_its_export_is_not_called_healthy(world, tmp_path):
    looping = retrained(world, tmp_path / "looping", [" Gladly. Take care, take care, take care."])
    result = rlhf.train(configure(world, tmp_path / "run", looping, "actor.learning_rate=1e-6"))
    first = result.events[0]
    assert (first.kind, first.step, first.action) == ("poor_start", 0, "warn")
    assert "said over again" in first.message and "no chat template" in first.message
    assert result.exit_code == 0 and "not sound" in result.message and "healthy" not in result.message
    assert rlhf.report(tmp_path / "run")["verdict"] == "poor from the start"


def test_a_one_word_task_learns_without_rambling_or_alarms(world, tmp_path):
    config = configure(
        world, tmp_path / "run", retrained(world, tmp_path / "terse", [" Gladly", " Not"]), "train.steps=60"
    )
    config.reward.model, config.reward.function = (
        None,
        lambda completions: [answer == " Not" for answer in completions],
    )
    assert rlhf.train(config).exit_code == 0
    late = rows(tmp_path / "run")[-30:]
    assert sum(row["reward"] for row in late) >= 24 and sum(row["answer_tokens"] for row in late) < 45
    assert set(decisions(tmp_path / "run")) <= {("reward_saturation", "warn")}


def test_a_run_whose_every_update_was_undone_is_no_success(world, tmp_path):
    config = configure(world, tmp_path, "checkpoint.every=3")
    result = train_with(
        config, lambda trainer, step: step == 3 and ruin_a_weight(trainer.task.learners["actor"])
    )
    assert (result.exit_code, result.exported_step) == (3, 0)


def test_large_uncalibrated_scores_are_no_diverging_critic(world, tmp_path):
    config = configure(world, tmp_path, function("scaled"), "reward.calibrate=false", "train.steps=7")
    assert rlhf.train(config).exit_code == 0
    assert "critic_divergence" not in {kind for kind, _ in decisions(tmp_path)}
