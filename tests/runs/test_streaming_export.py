"""Exports and the commands on a stored run hold no second model. benchmarks/lora_memory.py measures them."""

import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM, PreTrainedModel

import rlhf
from rlhf.runs.tensor_files import CHUNK_ELEMENTS, TensorFiles
from tests.helpers import configure, function, weight_gap

LORA = (function("letter_e"), "generation.max_answer_tokens=12", "guards.probe_answers=8", "train.steps=1")
LORA += ("algorithm=grpo", "train.batch_size=8", "actor.lora_rank=4", "actor.learning_rate=1e-3")
LORA += ("guards.enabled=false",)


@pytest.fixture
def loaded(monkeypatch):
    """The folders from which transformers loads a model."""
    folders, load = [], PreTrainedModel.from_pretrained.__func__

    def noting(cls, folder, *args, **kwargs):
        folders.append(str(folder))
        return load(cls, folder, *args, **kwargs)

    monkeypatch.setattr(PreTrainedModel, "from_pretrained", classmethod(noting))
    return folders


def test_tensors_written_in_any_order_are_read_by_safetensors(tmp_path):
    tensors = {
        "odd": torch.tensor([True, False, True]),
        "scalar": torch.tensor(3),
        "empty": torch.ones(0, 2),
        "turned": torch.randn(3, 5).bfloat16().T,
        "long": torch.randn(CHUNK_ELEMENTS + 1),
    }
    files = TensorFiles({tmp_path / "file": tensors})
    for name in reversed(tensors):
        files.put(name, tensors[name].double() if name == "turned" else tensors[name])
    read = load_file(tmp_path / "file")
    assert all(read[name].dtype == own.dtype and read[name].equal(own) for name, own in tensors.items())


def test_a_model_over_the_largest_file_is_sharded_as_transformers_reads_it(world, tmp_path):
    tensors = load_file(world / "actor/model.safetensors")
    files = TensorFiles.of_model(tmp_path, tensors, largest_file=100_000)
    for name, tensor in tensors.items():
        files.put(name, tensor)
    shutil.copy(world / "actor/config.json", tmp_path)
    read = AutoModelForCausalLM.from_pretrained(tmp_path).state_dict()
    assert len(list(tmp_path.glob("*.safetensors"))) > 2
    assert all(read[name].equal(tensor) for name, tensor in tensors.items())


@pytest.mark.parametrize("form", ["safetensors", "bin"])
def test_a_run_in_16_bits_exports_exactly_and_loads_its_model_once(world, tmp_path, loaded, form):
    start = shutil.copytree(world / "actor", tmp_path / "start")
    if form == "bin":
        torch.save(load_file(start / "model.safetensors"), start / "pytorch_model.bin")
        (start / "model.safetensors").unlink()
    settings = (f"actor.model={start}", "train.dtype=bf16", "actor.learning_rate=0")
    rlhf.train(configure(world, tmp_path / "run", *LORA, *settings))
    assert loaded == [str(start)] and weight_gap(tmp_path / "run/actor", world / "actor") == 0


def test_the_adapter_is_written_before_the_merge(world, tmp_path):
    def block_the_merge(row):
        (tmp_path / ".draft-actor").write_text("a file where its folder would go")

    with pytest.raises(rlhf.InputError, match="Cannot write"):
        rlhf.train(configure(world, tmp_path, *LORA), callbacks=[block_the_merge])
    assert (tmp_path / "adapter/adapter_model.safetensors").exists() and not (tmp_path / "actor").exists()


def test_eval_and_generate_load_the_base_alone_also_where_peft_could_not(world, tmp_path, loaded):
    start = shutil.copytree(world / "actor", tmp_path / "start")
    first = rlhf.train(configure(world, tmp_path / "first", *LORA, f"actor.model={start}")).output_dir
    second = rlhf.train(
        configure(world, tmp_path / "second", *LORA, f"actor.model={first}/adapter")
    ).output_dir
    for run in (first, second):
        loaded.clear()
        shared = rlhf.eval(run, answers=8)
        rlhf.generate(run)
        assert loaded == [str(start)] * 2
        merged = rlhf.eval(run, answers=8, overrides={"actor.model": run / "actor"})
        assert shared["examples"] == merged["examples"]
        assert shared["kl"] == pytest.approx(merged["kl"], abs=1e-4) and abs(shared["kl"]) > 1e-3
    changed = {name: tensor * 1.5 for name, tensor in load_file(start / "model.safetensors").items()}
    (start / "model.safetensors").unlink()
    save_file(changed, start / "model.safetensors")
    with pytest.raises(rlhf.InputError, match=r"adapter does not fit.*actor\.model="):
        rlhf.eval(first, answers=8)
