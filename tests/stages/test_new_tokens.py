"""LoRA reaches the tokens that a model has not been trained on, and its answers are read at the end."""

import json

import pytest
import torch
from peft import AutoPeftModelForCausalLM
from transformers import AutoModelForCausalLM, AutoTokenizer

import rlhf
from rlhf.config import load_config
from rlhf.core.errors import InputError
from rlhf.engine.start import plain_engine
from rlhf.models import lora
from rlhf.tasks.supervised.setting_up import prepare_supervised
from tests.data.helpers import write_jsonl
from tests.helpers import function, tiny_model, weight_gap
from tests.stages.helpers import run_stage, stage_config

TEMPLATE = "{% for m in messages %}{{ m.content }}<end>{% endfor %}"
MOODS = {"won": "<glad> That is good to hear.", "lost": "<sad> I am sorry about that."}
LORA = ("actor.lora_rank=8", "actor.learning_rate=2e-2", "guards.probe_answers=32")


@pytest.fixture(scope="module")
def moods(tmp_path_factory):
    rows = [{"prompt": f"{n} games I {verb}", "completion": MOODS[verb]} for n in range(20) for verb in MOODS]
    return write_jsonl(tmp_path_factory.mktemp("moods") / "moods.jsonl", rows)


def with_new_tokens(world, folder, family, **changes):
    model = tiny_model(world, folder, family, **changes)
    tokenizer = AutoTokenizer.from_pretrained(folder)
    tokenizer.add_tokens(["<glad>", "<sad>"])
    tokenizer.add_tokens(["<end>"], special_tokens=True)
    tokenizer.chat_template = TEMPLATE
    tokenizer.save_pretrained(folder)
    return model, tokenizer


def loaded(model, data, folder, *overrides, stored=None, task="sft"):
    config = stage_config(task, model, data, folder, *LORA, *overrides)
    return prepare_supervised(config, plain_engine(config)[0], folder, stored or {}, print)


@pytest.mark.parametrize("is_tied", [True, False])
def test_new_tokens_are_learned_and_every_later_command_works(world, moods, tmp_path, is_tied):
    base, tokenizer = with_new_tokens(world, tmp_path / "base", "llama", tie_word_embeddings=is_tied)
    run = tmp_path / "run"
    result = run_stage("sft", tmp_path / "base", moods, run, *LORA, "train.steps=50")
    assert result.verdict == "healthy"
    assert load_config(run / "config.yaml").actor.lora_tokens == ["<glad>", "<sad>", "<end>"]
    short = ["generation.temperature=0", "generation.max_answer_tokens=30"]
    for options in ({}, {"step": 50}, {"overrides": [*short, f"actor.model={run / 'actor'}"]}):
        asked = rlhf.generate(run, ["77 games I won", "77 games I lost"], **{"overrides": short} | options)
        assert [example["after"] for example in asked["examples"]] == list(MOODS.values())
    rlhf.export(run, tmp_path / "whole", step=50)
    rlhf.export(run, tmp_path / "adapter", adapter=True)
    assert weight_gap(run / "actor", tmp_path / "whole") == 0
    whole, ids = AutoModelForCausalLM.from_pretrained(run / "actor"), torch.arange(len(tokenizer))[None, -9:]
    adapted = AutoPeftModelForCausalLM.from_pretrained(tmp_path / "adapter")
    torch.testing.assert_close(adapted(ids).logits, whole(ids).logits, atol=1e-4, rtol=1e-4)
    assert torch.equal(whole.lm_head.weight[:-3], base.lm_head.weight)
    if is_tied:
        scored = [*short[1:], function("noisy"), "guards.probe_answers=8"]
        assert rlhf.eval(run, answers=4, overrides=scored)["kl"] > 10
        start = loaded(run / "adapter", moods, tmp_path / "next").learner.module.transformer
        torch.testing.assert_close(start.lm_head.weight, whole.lm_head.weight)


def test_answers_with_no_words_still_have_to_end(world, tmp_path):
    with_new_tokens(world, tmp_path / "base", "llama")
    rows = [{"prompt": f"{n} games", "completion": " :)"} for n in range(8)]
    path = write_jsonl(tmp_path / "rows.jsonl", rows)
    task = loaded(tmp_path / "base", path, tmp_path, "guards.probe_answers=8")
    task.begin(None)
    (warning,) = task.verdict(0).warnings
    assert "(no_stop)" in warning.message and "empty" not in warning.message


def test_a_model_that_never_stops_is_not_called_healthy(world, moods, tmp_path):
    with_new_tokens(world, tmp_path / "base", "llama")
    options = (*LORA, "train.steps=30", "actor.lora_tokens=[]")
    result = run_stage("sft", tmp_path / "base", moods, tmp_path / "run", *options)
    assert result.evaluation["learned"] and (result.verdict, result.exit_code) == ("poor answers", 0)
    assert "do not end" in result.message and "healthy" not in result.message
    assert rlhf.export(tmp_path / "run", tmp_path / "out", step=30)["verdict"] == "poor answers"
    assert "That verdict is by the loss" in (tmp_path / "out" / "README.md").read_text()


def test_a_model_that_says_nothing_is_not_called_healthy(world, pairs, tmp_path):
    model = tiny_model(world, tmp_path / "base", "gpt2")
    model.transformer.ln_f.bias.data = 20 * model.lm_head.weight.data[model.config.eos_token_id]
    model.save_pretrained(tmp_path / "base")
    result = run_stage("sft", tmp_path / "base", pairs, tmp_path / "run", "train.steps=1")
    assert result.verdict == "poor answers" and "100% of answers are empty" in result.message


@pytest.mark.parametrize(
    ("flaw", "expected"),
    [
        (None, []),
        ("undeclared", ["<end>"]),
        ("blank", ["<end>"]),
        ("twin", ["<end>"]),
        ("mean", ["<end>"]),
    ],
)
def test_a_token_that_the_model_has_is_trained_only_if_it_looks_untrained(world, tmp_path, flaw, expected):
    size = len(AutoTokenizer.from_pretrained(world / "actor")) + 3
    ends = 2 if flaw == "undeclared" else [2, size - 1]
    model, _ = with_new_tokens(world, tmp_path, "llama", vocab_size=size, eos_token_id=ends)
    head = model.lm_head.weight.data
    head[-1] = {"twin": head[-2], "mean": head[:-1].mean(0)}.get(flaw, head[-1])
    model.model.embed_tokens.weight.data[-1] *= flaw != "blank"
    model.save_pretrained(tmp_path)
    rows = write_jsonl(
        tmp_path / "rows.jsonl",
        [{"messages": [{"role": role, "content": "Hello"} for role in ("user", "assistant")]}],
    )
    task = loaded(tmp_path, rows, tmp_path / "run")
    assert task.config.actor.lora_tokens == expected
    assert all(map(lora.is_adapter, task.learner.shapes)) == (not expected)


def test_an_older_run_goes_on_without_token_rows(world, moods, tmp_path):
    with_new_tokens(world, tmp_path, "llama")
    stored = loaded(tmp_path, moods, tmp_path / "run").origin
    del stored["actor.lora_tokens"]
    assert all(map(lora.is_adapter, loaded(tmp_path, moods, tmp_path / "run", stored=stored).learner.shapes))


def test_lora_modules_takes_a_list(world, pairs, tmp_path):
    modules = "actor.lora_modules=[q_proj, v_proj]"
    task = loaded(world / "actor", pairs, tmp_path, modules)
    assert {name.split(".")[-4] for name in task.learner.shapes} == {"q_proj", "v_proj"}
    loaded(world / "actor", pairs, tmp_path, modules, stored=json.loads(json.dumps(task.origin)))
    with pytest.raises(InputError, match="'w_proj' is in no linear layer's name"):
        loaded(world / "actor", pairs, tmp_path, "actor.lora_modules=[q_proj, w_proj]")
    with pytest.raises(InputError, match="'<odd>' is not in the tokenizer's vocabulary"):
        loaded(world / "actor", pairs, tmp_path, "actor.lora_tokens=[<odd>]")
