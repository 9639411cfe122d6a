"""Models that several ranks load in the type of their files."""

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM, AutoModelForMaskedLM

from rlhf.models.actor import load_language_model
from rlhf.models.classifier import start_classifier
from rlhf.models.loading import LoadOptions
from tests.helpers import tiny_model

MAPPED = LoadOptions(torch.float32, mapped_for=torch.bfloat16)


def assert_as_if_loaded_in_fp32(model, folder):
    plain = load_language_model(str(folder), LoadOptions())
    assert model.fingerprint == plain.fingerprint
    for tensors in (torch.nn.Module.parameters, torch.nn.Module.buffers):
        assert all(a.float().equal(b) for a, b in zip(tensors(model), tensors(plain), strict=True))


@pytest.mark.parametrize("shard_size", ["1GB", "20KB"])
def test_weights_in_16_bits_are_not_widened_on_loading(world, tmp_path, shard_size):
    model = tiny_model(world, tmp_path / "wide", "llama").bfloat16()
    model.save_pretrained(tmp_path / "model", max_shard_size=shard_size)
    mapped = load_language_model(str(tmp_path / "model"), MAPPED)
    assert {weight.dtype for weight in mapped.parameters()} == {torch.bfloat16}
    assert_as_if_loaded_in_fp32(mapped, tmp_path / "model")


def test_a_weight_in_fp32_among_them_is_not_rounded(world, tmp_path):
    tiny_model(world, tmp_path, "llama").bfloat16().save_pretrained(tmp_path)
    weights = load_file(tmp_path / "model.safetensors") | {"model.norm.weight": torch.full((32,), 1.001)}
    save_file({name: weight.clone() for name, weight in weights.items()}, tmp_path / "model.safetensors")
    assert_as_if_loaded_in_fp32(load_language_model(str(tmp_path), MAPPED), tmp_path)


@pytest.mark.parametrize(
    ("family", "kind"), [("llama", AutoModelForCausalLM), ("bert", AutoModelForMaskedLM)]
)
def test_a_reward_models_start_stays_mapped_and_gets_the_head_that_one_process_draws(
    world, tmp_path, family, kind
):
    tiny_model(world, tmp_path, family, kind).bfloat16().save_pretrained(tmp_path)
    mapped, plain = (start_classifier(str(tmp_path), options, seed=1) for options in (MAPPED, LoadOptions()))
    assert mapped.transformer.get_input_embeddings().weight.dtype == torch.bfloat16
    assert mapped.fingerprint == plain.fingerprint
    assert all(a.float().equal(b) for a, b in zip(mapped.parameters(), plain.parameters(), strict=True))
