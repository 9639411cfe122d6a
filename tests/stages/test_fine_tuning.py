import json
from contextlib import closing

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from rlhf.core.errors import InputError
from rlhf.loop.ending import finish
from tests.data.helpers import write_jsonl
from tests.helpers import decisions, rows, tiny_model, trainer_for, weight_gap
from tests.stages.helpers import Listener, run_stage, stage_config


@pytest.fixture(scope="module")
def base(world, tmp_path_factory):
    folder = tmp_path_factory.mktemp("base")
    tiny_model(world, folder, "gpt2", pad_token_id=2, initializer_range=0.02)
    return folder


@pytest.mark.parametrize("family", ["llama", "neox"])  # packed, and padded
def test_the_loss_is_transformers_own_on_the_answers_and_their_ends(world, pairs, tmp_path, family):
    model = tiny_model(world, tmp_path / "model", family)
    tokenizer, few = AutoTokenizer.from_pretrained(world / "actor"), rows(pairs.parent, "pairs")[:5]
    total = tokens = 0
    for row in few:
        ids = torch.tensor([[*tokenizer(row["prompt"] + row["chosen"])["input_ids"], tokenizer.eos_token_id]])
        given = len(tokenizer(row["prompt"])["input_ids"])
        labels = ids.masked_fill(torch.arange(ids.shape[1]) < given, -100)
        total += model(ids, labels=labels).loss * (ids.shape[1] - given)
        tokens += ids.shape[1] - given
    (total / tokens).backward()
    options = ("train.steps=1", "train.batch_size=5", "train.micro_batch_tokens=70", "data.held_out=0")
    run_stage("sft", tmp_path / "model", write_jsonl(tmp_path / "few.jsonl", few), tmp_path / "run", *options)
    (row,) = rows(tmp_path / "run")
    assert row["loss"] == pytest.approx(total.item() / tokens, rel=1e-5)
    norm = torch.cat([weight.grad.flatten() for weight in model.parameters()]).norm()
    assert row["grad_norm"] == pytest.approx(norm.item(), rel=1e-4)


def test_it_learns_to_answer_and_to_stop_where_pad_is_eos(base, pairs, tmp_path):
    result = run_stage("sft", base, pairs, tmp_path, "train.steps=80", "actor.learning_rate=1e-2")
    before, after = result.evaluation["before"], result.evaluation["after"]
    assert result.exit_code == 0 and after["perplexity"] < before["perplexity"] / 20
    assert f"{after['perplexity']:.2f} after" in result.message and result.verdict == "healthy"
    tokenizer = AutoTokenizer.from_pretrained(tmp_path / "actor")
    prompt = tokenizer(rows(pairs.parent, "pairs")[0]["prompt"], return_tensors="pt")
    output = AutoModelForCausalLM.from_pretrained(tmp_path / "actor").generate(**prompt, max_new_tokens=30)
    answer = tokenizer.decode(output[0, prompt["input_ids"].shape[1] :])
    assert answer.startswith(" Gladly.") and answer.endswith(f".{tokenizer.eos_token}")


@pytest.mark.parametrize("task", ["sft", "reward"])
def test_a_killed_lora_run_resumes_to_the_same_weights(base, pairs, tmp_path, task):
    options = ("actor.lora_rank=2", "checkpoint.every=2", "actor.special_tokens=[<new>]")
    whole = run_stage(task, base, pairs, tmp_path / "whole", *options)
    with pytest.raises(SystemExit):
        run_stage(task, base, pairs, tmp_path / "cut", *options, listener=Listener(dies_at=(1, 3)))
    with pytest.raises(InputError, match=r"Cannot resume: .*lora_rank"):
        run_stage(task, base, pairs, tmp_path / "cut", *options, "actor.lora_rank=4", resume=True)
    resumed = run_stage(task, base, pairs, tmp_path / "cut", *options, resume=True)
    name = "actor" if task == "sft" else "reward"
    assert weight_gap(tmp_path / "whole" / name, tmp_path / "cut" / name) == 0
    assert rows(tmp_path / "whole") == rows(tmp_path / "cut") and whole.evaluation == resumed.evaluation
    sizes = [
        json.loads((path / "config.json").read_text())["vocab_size"]
        for path in (base, tmp_path / "cut" / name)
    ]
    assert sizes[1] == sizes[0] + 1


def test_lora_also_leaves_its_adapter(base, pairs, tmp_path):
    run_stage("sft", base, pairs, tmp_path, "actor.lora_rank=2", "train.steps=1", "data.held_out=0.01")
    assert json.loads((tmp_path / "adapter/adapter_config.json").read_text())["r"] == 2


def test_weights_saved_in_fp16_are_trained_in_fp32(base, pairs, tmp_path):
    """With fp16 weights Adam's ε rounds to 0, and the second step's loss is NaN."""
    model = AutoModelForCausalLM.from_pretrained(base, dtype=torch.float16)
    model.save_pretrained(tmp_path / "half")
    AutoTokenizer.from_pretrained(base).save_pretrained(tmp_path / "half")
    ids = torch.tensor([[5, 6, 7, 8]])
    model(ids, labels=ids).loss.backward()
    torch.optim.AdamW(model.parameters(), 1e-3).step()
    assert model(ids, labels=ids).loss.isnan()
    result = run_stage("sft", tmp_path / "half", pairs, tmp_path / "run", "data.held_out=0.01")
    assert result.evaluation["learned"] and {event.kind for event in result.events} <= {"poor_answers"}


def test_int8_weights_are_refused_with_the_cause(base, pairs, tmp_path):
    model = AutoModelForCausalLM.from_pretrained(base)
    model.config.quantization_config = {"quant_method": "bitsandbytes", "load_in_8bit": True}
    model.config.save_pretrained(tmp_path / "int8")
    AutoTokenizer.from_pretrained(base).save_pretrained(tmp_path / "int8")
    with pytest.raises(InputError, match=r"int8 weights give a loss of 0\.0 or NaN"):
        run_stage("sft", tmp_path / "int8", pairs, tmp_path / "run", "actor.lora_rank=2")


def test_an_encoder_is_refused(world, pairs, tmp_path):
    tiny_model(world, tmp_path / "bert", "bert")
    with pytest.raises(InputError, match="is an encoder"):
        run_stage("sft", tmp_path / "bert", pairs, tmp_path / "run")


def finished(trainer):
    with closing(trainer.recorder):
        return finish(trainer.supervisor, trainer.run(lambda: False))


def test_lasting_nan_gradients_are_never_applied_and_stop_the_run(base, pairs, tmp_path):
    trainer = trainer_for(
        stage_config("sft", base, pairs, tmp_path, "train.steps=40", "guards.max_rollbacks=1")
    )
    norm = trainer.task.learner.module.transformer.transformer.ln_f
    norm.weight.register_hook(lambda gradient: gradient * (torch.nan if trainer.progress.step >= 2 else 1))
    result = finished(trainer)
    assert (result.status, result.exit_code, result.steps) == ("stopped", 3, 8)
    assert "Non-finite gradient of the actor's transformer.transformer.ln_f.weight" in result.message
    assert [row["applied"] for row in rows(tmp_path)] == [True] * 2 + [False] * 6
    assert weight_gap(tmp_path / "actor", base) < 0.01


def test_a_loss_that_overflows_on_some_rows_is_skipped_and_logged(base, pairs, tmp_path):
    (rare,) = AutoTokenizer.from_pretrained(base)(" kettle", add_special_tokens=False)["input_ids"]
    trainer = trainer_for(
        stage_config("sft", base, pairs, tmp_path / "run", "train.steps=12", "train.batch_size=4")
    )

    def overflow(layer, inputs, output):
        return (
            output.masked_fill((inputs[0] == rare)[..., None], torch.inf)
            if torch.is_grad_enabled()
            else output
        )

    trainer.task.learner.module.transformer.get_input_embeddings().register_forward_hook(overflow)
    result, log = finished(trainer), rows(tmp_path / "run")
    skipped = [row["step"] for row in log if row["loss"] is None]
    assert 0 < len(skipped) < 6 and skipped == [row["step"] for row in log if not row["applied"]]
    assert [event.step for event in result.events if "Non-finite loss" in event.message] == skipped
    assert result.exit_code == 0 and result.evaluation["learned"]


def test_a_ruinous_learning_rate_is_rolled_back_and_never_exported(world, pairs, tmp_path):
    options = ("train.steps=12", "actor.learning_rate=3", "guards.probe_every=4", "data.held_out=0.03")
    result = run_stage("sft", world / "actor", pairs, tmp_path, *options)
    assert ("loss_spike", "rollback") in decisions(tmp_path)
    assert "lower actor.learning_rate" in result.events[0].message
    assert result.evaluation["after"]["loss"] < result.evaluation["before"]["loss"] + 0.3


def test_added_tokens_leave_a_frozen_trunk_exact_in_16_bits(base, pairs, tmp_path, caplog):
    model, tokenizer = AutoModelForCausalLM.from_pretrained(base), AutoTokenizer.from_pretrained(base)
    tokenizer.add_tokens([f"<extra{number}>" for number in range(9)])
    for part in (model, tokenizer):
        part.save_pretrained(tmp_path / "start")
    options = ("train.steps=1", "train.dtype=bf16", "actor.lora_rank=2")
    run_stage("sft", tmp_path / "start", pairs, tmp_path / "run", *options)
    before = model.get_input_embeddings().weight
    after = AutoModelForCausalLM.from_pretrained(tmp_path / "run" / "actor").get_input_embeddings().weight
    changed = (after[: len(before)] != before).any(1).nonzero()
    assert len(after) > len(before) and changed.flatten().tolist() == [tokenizer.eos_token_id]
    assert "exported rounded" not in caplog.text
