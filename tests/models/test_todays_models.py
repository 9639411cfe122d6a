"""Wrapped checkpoints, models with their own code, revisions, LoRA's scale and LongRoPE."""

import json
import shutil

import pytest
import torch
from safetensors.torch import load_file
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText

import rlhf
from rlhf.config import dump_config
from rlhf.config.schema import LearnerConfig
from rlhf.models import files
from rlhf.models.actor import load_language_model, make_trainable
from rlhf.models.loading import LoadOptions
from tests.data.helpers import PLAIN, numbered, write_jsonl
from tests.helpers import rows

SHAPE = {"vocab_size": len(PLAIN), "hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 2}
SHAPE |= {"num_attention_heads": 2, "num_key_value_heads": 2, "initializer_range": 0.3}
SHAPE |= {"eos_token_id": 1, "pad_token_id": 1}


def saved(folder, model_type, auto_class=AutoModelForCausalLM, shard="1GB", **settings):
    torch.manual_seed(0)
    model = auto_class.from_config(AutoConfig.for_model(model_type, **settings))
    model.save_pretrained(folder, max_shard_size=shard)
    PLAIN.save_pretrained(folder)
    return model


def config(folder, actor=None, **settings):
    return rlhf.Config(
        output_dir=folder / "run",
        actor={"model": folder / "model", "learning_rate": 1e-2, **(actor or {})},
        reward={"function": lambda completions: [sum(map(ord, answer)) % 7 for answer in completions]},
        data={"path": write_jsonl(folder / "p.jsonl", numbered(6))},
        generation={"max_answer_tokens": 10},
        train={"steps": 1, "warmup_steps": 0, "batch_size": 4},
        guards={"probe_answers": 4, "enabled": False},
        eval={"answers": 0},
        **settings,
    )


@pytest.mark.parametrize(("lora_rank", "shard"), [(0, "1GB"), (2, "20KB")])
def test_the_export_of_a_wrapped_text_model_loads_as_the_original_did(tmp_path, lora_rank, shard):
    text = SHAPE | {"head_dim": 16, "layer_types": ["linear_attention", "full_attention"]}
    text |= {
        f"linear_{name}": 2 for name in ("num_key_heads", "num_value_heads", "key_head_dim", "value_head_dim")
    }
    vision = {"depth": 1, "hidden_size": 8, "intermediate_size": 8, "num_heads": 2, "out_hidden_size": 16}
    vision |= {"num_position_embeddings": 4, "patch_size": 2}
    original = saved(
        tmp_path / "model",
        "qwen3_5",
        AutoModelForImageTextToText,
        shard,
        text_config=text,
        vision_config=vision,
    )
    (tmp_path / "model/preprocessor_config.json").write_text("{}")
    rlhf.train(config(tmp_path, {"lora_rank": lora_rank}))
    folder = tmp_path / "run/actor"
    exported, report = AutoModelForImageTextToText.from_pretrained(folder, output_loading_info=True)
    assert exported.config.architectures == [type(original).__name__]
    assert not report["missing_keys"] and not report["unexpected_keys"]
    before = original.state_dict()
    changed = {name for name, weight in exported.state_dict().items() if not weight.equal(before[name])}
    assert changed and not any("visual" in name for name in changed)
    assert (folder / "preprocessor_config.json").exists()
    tokens = torch.tensor([[5, 6, 7]])
    assert torch.allclose(
        AutoModelForCausalLM.from_pretrained(folder)(tokens).logits, exported(tokens).logits
    )


OWN_CODE = """
from pathlib import Path
from transformers import LlamaConfig, LlamaForCausalLM

Path({witness!r}).touch()

class OwnConfig(LlamaConfig):
    model_type = "own"

class OwnModel(LlamaForCausalLM):
    config_class = OwnConfig
"""


def test_a_models_own_code_runs_only_when_trusted_and_is_exported(tmp_path, monkeypatch):
    monkeypatch.setattr("transformers.dynamic_module_utils.HF_MODULES_CACHE", str(tmp_path / "modules"))
    monkeypatch.syspath_prepend(tmp_path / "modules")
    saved(tmp_path / "model", "llama", **SHAPE)
    (tmp_path / "model/own.py").write_text(OWN_CODE.format(witness=str(tmp_path / "ran")))
    own = {
        "model_type": "own",
        "auto_map": {"AutoConfig": "own.OwnConfig", "AutoModelForCausalLM": "own.OwnModel"},
    }
    path = tmp_path / "model/config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | own))
    with pytest.raises(rlhf.InputError, match="set trust_remote_code: true"):
        rlhf.train(config(tmp_path))
    assert not (tmp_path / "ran").exists()
    rlhf.train(config(tmp_path, trust_remote_code=True))
    files.trust_remote_code.set(False)
    shutil.rmtree(tmp_path / "model")
    exported = AutoModelForCausalLM.from_pretrained(tmp_path / "run/actor", trust_remote_code=True)
    assert type(exported).__name__ == "OwnModel"


def test_a_revision_picks_the_weights(tmp_path, monkeypatch):
    repository = tmp_path / "hub/models--owner--model"
    (repository / "refs").mkdir(parents=True)
    for branch, commit, layers in (("main", "a" * 40, 2), ("small", "b" * 40, 1)):
        (repository / "refs" / branch).write_text(commit)
        saved(repository / "snapshots" / commit, "llama", **SHAPE | {"num_hidden_layers": layers})
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path / "hub"))
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    settings = config(tmp_path, {"model": "owner/model", "revision": "small"})
    assert "model: owner/model@small" in dump_config(settings)
    rlhf.train(settings)
    weights = load_file(tmp_path / "run/actor/model.safetensors")
    assert any("layers.0" in name for name in weights) and not any("layers.1" in name for name in weights)


def test_lora_alpha_scales_the_change(tmp_path):
    saved(tmp_path, "llama", **SHAPE)
    for alpha, scale in ((None, 1), (6, 3)):
        model = load_language_model(str(tmp_path), LoadOptions())
        make_trainable(model, LearnerConfig(lora_rank=2, lora_alpha=alpha))
        assert model.transformer.model.layers[0].mlp.up_proj.scaling == {"default": scale}


@pytest.mark.parametrize("original", [8, 32])
def test_sampling_and_training_agree_across_long_ropes_switch(tmp_path, original):
    rope = {"rope_type": "longrope", "short_factor": [1.0] * 4, "long_factor": [8.0] * 4, "rope_theta": 1e4}
    lengths = {"max_position_embeddings": 64, "original_max_position_embeddings": original}
    saved(tmp_path / "model", "phi3", **SHAPE, **lengths, rope_parameters=rope)
    rlhf.train(config(tmp_path))
    (row,) = rows(tmp_path / "run")
    assert row["logprob_mismatch"] < 1e-4 and abs(row["kl"]) < 1e-4
