import shutil

import torch
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM

import rlhf
from tests.helpers import configure, train_with, weight_gap
from tests.ranks.scenarios import LORA, SMALL, STILL


def test_lora_in_16_bits_exports_its_start_at_a_learning_rate_of_zero(world, tmp_path):
    folder = rlhf.train(configure(world, tmp_path / "run", *SMALL, *STILL, *LORA)).output_dir
    assert weight_gap(folder / "actor", world / "actor") == 0
    assert weight_gap(folder / "actor_ema", world / "actor") == 0


def test_a_start_that_has_gone_is_exported_rounded_and_says_so(world, tmp_path, caplog):
    start = shutil.copytree(world / "actor", tmp_path / "start")
    config = configure(world, tmp_path / "run", *SMALL, *STILL, *LORA, f"actor.model={start}")
    train_with(config, lambda *_: shutil.rmtree(start, ignore_errors=True))
    assert 0 < weight_gap(tmp_path / "run" / "actor", world / "actor") < 0.01
    assert "exported rounded" in caplog.text


def test_a_start_that_is_an_adapter_is_exported_exactly_too(world, tmp_path, caplog):
    torch.manual_seed(0)
    base = AutoModelForCausalLM.from_pretrained(world / "actor")
    adapted = get_peft_model(base, LoraConfig(r=2, lora_alpha=0.1, init_lora_weights=False))
    adapted.save_pretrained(tmp_path / "start")
    adapted.merge_and_unload().save_pretrained(tmp_path / "merged")
    rlhf.train(configure(world, tmp_path / "run", *SMALL, *STILL, *LORA, f"actor.model={tmp_path / 'start'}"))
    assert weight_gap(tmp_path / "run" / "actor", tmp_path / "merged") == 0
    assert "exported rounded" not in caplog.text
