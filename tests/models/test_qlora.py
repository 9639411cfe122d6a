"""LoRA on weights in 4 bits, set against transformers' and PEFT's own use of bitsandbytes."""

import json
import shutil

import pytest
import torch
from peft import LoraConfig, PeftModel, get_peft_model
from transformers import (
    AutoModelForCausalLM,
    AutoModelForSequenceClassification,
    AutoTokenizer,
    BitsAndBytesConfig,
)

import rlhf
from rlhf.engine.device import Device
from rlhf.models.actor import load_language_model
from rlhf.models.batch import Span
from rlhf.models.four_bit import four_bit_layers
from rlhf.models.loading import LoadOptions
from rlhf.models.quantization import require_bitsandbytes
from tests.helpers import configure, function, rows, tiny_model, train_with
from tests.stages.helpers import run_stage, write_pairs

QLORA = ("actor.lora_rank=4", "actor.lora_alpha=6", "actor.quantize=nf4")
BRIEF = (function("letter_e"), "generation.max_answer_tokens=12", "guards.probe_answers=8", "train.steps=2")
TOKENS = torch.arange(5, 25)[None]


def logits(model):
    # In train mode bitsandbytes' layers compute alike on every processor. They have no dropout.
    for layer in model.eval().modules():
        layer.training = type(layer).__name__ == "Linear4bit"
    return model(TOKENS).logits.detach().float()


def gap(one, other):
    return float((logits(one) - logits(other)).abs().max())


def plain(folder):
    return AutoModelForCausalLM.from_pretrained(folder)


def by_transformers(folder, **settings):
    settings = {"load_in_4bit": True, "bnb_4bit_quant_type": "nf4"} | settings
    return AutoModelForCausalLM.from_pretrained(folder, quantization_config=BitsAndBytesConfig(**settings))


def ours(folder, **options):
    return load_language_model(str(folder), LoadOptions(fast_path=False, **options)).transformer


@pytest.fixture(scope="module")
def run(world, tmp_path_factory):
    """PPO's folder, and its task."""
    settings = (*QLORA, *BRIEF, "actor.learning_rate=1e-3", "guards.enabled=false", "eval.answers=8")
    trainers = []
    config = configure(world, tmp_path_factory.mktemp("qlora"), *settings)
    return train_with(config, lambda trainer, _: trainers.append(trainer)).output_dir, trainers[0].task


@pytest.fixture(scope="module")
def stored(world, tmp_path_factory):
    """As such checkpoints are published: with the scales quantised too."""
    folder = tmp_path_factory.mktemp("stored")
    by_transformers(world / "actor", bnb_4bit_use_double_quant=True).save_pretrained(folder)
    AutoTokenizer.from_pretrained(world / "actor").save_pretrained(folder)
    return folder


def test_one_trunk_in_4_bits_serves_all_and_sampling_agrees_with_training(run):
    folder, task = run
    first, second = rows(folder)
    assert abs(first["kl"]) < 1e-4 < abs(second["kl"])
    assert max(first["logprob_mismatch"], second["logprob_mismatch"]) < 1e-3
    actor, critic = (four_bit_layers(learner.module).values() for learner in task.learners.values())
    assert len(actor) == 12 and task.parts.sampler.reference.module is task.actor.module
    for own, other in zip(actor, critic, strict=True):
        assert own.weight.nbytes == own.in_features * own.out_features / 2
        assert (own.weight.data_ptr(), own.scales.data_ptr()) == (
            other.weight.data_ptr(),
            other.scales.data_ptr(),
        )


def test_the_export_and_the_adapter_are_the_model_that_was_judged(world, run):
    folder, task = run
    judged = task.actor(task.actor.module.batch([Span(TOKENS[0].tolist(), 0)])).detach()
    exported = plain(folder / "actor")
    assert (logits(exported)[0] - judged).abs().max() < 1e-4
    assert (
        gap(PeftModel.from_pretrained(by_transformers(world / "actor"), folder / "adapter"), exported) < 1e-4
    )
    assert gap(by_transformers(world / "actor"), exported) > 0.01
    assert gap(PeftModel.from_pretrained(plain(world / "actor"), folder / "adapter"), exported) > 0.01


def test_an_export_that_is_quantised_again_keeps_what_it_learned(world, run, tmp_path):
    start = run[0] / "actor"
    assert (
        gap(ours(start, quantize=True), plain(start))
        < 1e-4
        < 0.01
        < gap(by_transformers(start), plain(start))
    )
    pairs = write_pairs(tmp_path / "pairs.jsonl")
    second = run_stage("sft", start, pairs, tmp_path / "sft", *QLORA).output_dir
    assert gap(plain(second / "actor"), plain(start)) > 0.01
    assert gap(ours(second / "actor", quantize=True), plain(second / "actor")) < 1e-4
    assert gap(PeftModel.from_pretrained(plain(start), second / "adapter"), plain(second / "actor")) < 1e-4
    with pytest.raises(rlhf.InputError, match="would erase it"):
        ours(second / "adapter", quantize=True)


def test_what_descends_from_4_bits_is_not_quantised_without_its_factors(world, run, tmp_path):
    pairs, settings = write_pairs(tmp_path / "pairs.jsonl"), ("train.steps=1", "actor.lora_rank=2")
    between = run_stage("sft", run[0] / "actor", pairs, tmp_path / "plain", *settings).output_dir
    with pytest.raises(rlhf.InputError, match="descends from weights in 4 bits"):
        ours(between / "actor", quantize=True)


def test_an_adapter_that_was_merged_and_quantised_is_not_stacked_on(world, tmp_path):
    get_peft_model(plain(world / "actor"), LoraConfig(r=2)).save_pretrained(tmp_path / "start")
    pairs, settings = write_pairs(tmp_path / "pairs.jsonl"), (*QLORA, "train.steps=1")
    folder = run_stage("sft", tmp_path / "start", pairs, tmp_path / "run", *settings).output_dir
    assert not (folder / "adapter").exists()
    with pytest.raises(rlhf.InputError, match="then quantised that"):
        rlhf.export(folder, tmp_path / "out", adapter=True)


@pytest.mark.parametrize(
    ("adapter", "caveat"), [(True, "only on such a base"), (False, "erases the training")]
)
def test_a_card_says_what_4_bits_mean_for_its_user(run, tmp_path, adapter, caveat):
    rlhf.export(run[0], tmp_path, adapter=adapter)
    assert caveat in (tmp_path / "README.md").read_text()


def test_eval_repeats_the_runs_own_and_a_resume_needs_the_same_quantisation(world, run, tmp_path):
    evaluation = json.loads((run[0] / "result.json").read_text())["evaluation"]
    again = rlhf.eval(run[0], answers=8)
    assert again["examples"] == evaluation["examples"] and again["kl"] == pytest.approx(
        evaluation["kl"], abs=1e-4
    )
    copy = shutil.copytree(run[0], tmp_path / "run")
    with pytest.raises(rlhf.InputError, match=r"actor\.quantize changed from 'nf4' to None"):
        rlhf.train(configure(world, copy, *QLORA[:2], *BRIEF), resume=True)


def test_gradients_and_the_export_match_the_unpacked_model(world, tmp_path):
    tiny_model(world, tmp_path / "model", "gpt2")  # whose weights are stored transposed
    settings = (
        *QLORA,
        *BRIEF,
        f"actor.model={tmp_path / 'model'}",
        "actor.learning_rate=1e-3",
        "algorithm=rloo",
    )
    settings += (
        "train.steps=1",
        "train.batch_size=8",
        "guards.enabled=false",
        "actor.gradient_checkpointing=true",
    )
    quantised = rlhf.train(configure(world, tmp_path / "run", *settings)).output_dir
    unpacked = by_transformers(tmp_path / "model").dequantize(torch.float32)
    weights = {
        name: weight.T if ".c_" in name and weight.ndim == 2 else weight
        for name, weight in unpacked.state_dict().items()
    }
    model = plain(tmp_path / "model")
    model.load_state_dict(weights)
    model.save_pretrained(tmp_path / "model")
    same = rlhf.train(configure(world, tmp_path / "plain", *settings, "actor.quantize=null")).output_dir
    assert rows(quantised)[0]["actor_grad_norm"] == pytest.approx(rows(same)[0]["actor_grad_norm"], rel=1e-3)
    assert gap(plain(quantised / "actor"), plain(same / "actor")) < 1e-3 < gap(plain(same / "actor"), model)


def test_a_checkpoint_in_4_bits_trains_as_it_is(world, stored, tmp_path):
    assert gap(ours(stored), plain(stored)) < 1e-4
    settings = (*BRIEF, f"actor.model={stored}", "actor.lora_rank=4", "actor.learning_rate=1e-3")
    folder = rlhf.train(configure(world, tmp_path / "run", *settings, "guards.enabled=false")).output_dir
    exported = plain(folder / "actor")
    assert "quantization_config" not in (folder / "actor/config.json").read_text()
    assert gap(PeftModel.from_pretrained(plain(stored), folder / "adapter"), exported) < 1e-4
    assert gap(ours(folder / "adapter"), exported) < 1e-4 < 0.01 < gap(plain(stored), exported)


@pytest.mark.parametrize("start", ["stored", "encoder"])
def test_a_reward_model_learns_in_4_bits(world, stored, tmp_path, start):
    model = stored if start == "stored" else tmp_path / "bert"
    if start == "encoder":
        tiny_model(world, model, "bert", AutoModelForSequenceClassification, num_labels=1)
    pairs, settings = write_pairs(tmp_path / "pairs.jsonl"), ("reward.learning_rate=1e-2", "train.steps=8")
    folder = run_stage(
        "reward", model, pairs, tmp_path / "run", *QLORA, *settings, "reward.junk=false"
    ).output_dir
    assert rows(folder)[-1]["loss"] < rows(folder)[0]["loss"] - 0.05
    _, report = AutoModelForSequenceClassification.from_pretrained(
        folder / "reward", output_loading_info=True
    )
    assert not any(report.values()) and (folder / "reward/qlora/low_rank.safetensors").exists()


def test_in_bf16_the_first_kl_is_near_0(world, tmp_path):
    config = configure(
        world, tmp_path, *QLORA, *BRIEF, "train.steps=1", "train.dtype=bf16", "guards.enabled=false"
    )
    (row,) = rows(rlhf.train(config).output_dir)
    assert row["applied"] and abs(row["kl"]) < 0.05 and row["actor_grad_norm"] > 0


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (["actor.quantize=nf4"], "needs LoRA"),
        (["actor.quantize=int8", "actor.lora_rank=2"], "nf4"),
        ([*QLORA, "critic.zero_stage=3"], r"Set critic\.zero_stage to 2"),
        (["actor.model={stored}"], r"stored in 4 bits.*Set actor\.lora_rank"),
        (["actor.model={stored}", "actor.lora_rank=2", "actor.zero_stage=3"], "ZeRO stage 3 cannot shard"),
        (["actor.model={gptq}", "actor.lora_rank=2"], "quantised with gptq"),
    ],
)
def test_what_cannot_run_is_refused_by_name(world, stored, tmp_path, overrides, message):
    gptq = shutil.copytree(world / "actor", tmp_path / "gptq")
    config = json.loads((gptq / "config.json").read_text())
    (gptq / "config.json").write_text(json.dumps(config | {"quantization_config": {"quant_method": "gptq"}}))
    overrides = [each.format(stored=stored, gptq=gptq) for each in overrides]
    with pytest.raises(rlhf.InputError, match=message):
        rlhf.train(configure(world, tmp_path / "run", *BRIEF, *overrides))


def test_an_old_card_is_refused_by_name():
    with pytest.raises(rlhf.InputError, match=r"Tesla M40 \(compute capability 5\.2\)"):
        require_bitsandbytes(Device("cuda", "Tesla M40", (5, 2)))
