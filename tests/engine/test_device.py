import os
import sys
from contextlib import closing

import pytest
import torch
from transformers import AutoModelForCausalLM, LlamaConfig

import rlhf
from rlhf import InputError
from rlhf.config import with_overrides
from rlhf.engine.device import Device, require_kernels
from rlhf.engine.start import plain_engine
from rlhf.tasks.stored_run import StoredRun
from tests.helpers import ROOT, configure, run, trainer_for
from tests.ranks.scenarios import LORA, SMALL

CUDA_13 = ["sm_75", "sm_80", "sm_86", "sm_90", "sm_100", "sm_120"]
no_gpu = pytest.mark.skipif(torch.cuda.is_available(), reason="needs a torch that finds no GPU")


@pytest.fixture
def driver_lists(tmp_path, monkeypatch):
    """Puts an nvidia-smi on the PATH that prints the given text."""

    def install(text):
        (tmp_path / "nvidia-smi").write_text(f"#!/bin/sh\necho '{text}'\n")
        (tmp_path / "nvidia-smi").chmod(0o755)

    monkeypatch.setenv("PATH", f"{tmp_path}{os.pathsep}{os.environ['PATH']}")
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    return install


@pytest.mark.parametrize(
    ("capability", "built", "runs"),
    [
        ((7, 0), CUDA_13, False),
        ((7, 5), ["sm_70"], True),
        ((8, 9), CUDA_13, True),
        ((10, 3), CUDA_13, True),
        ((12, 0), ["sm_90"], False),
        ((12, 0), ["sm_90", "compute_90"], True),
        ((7, 0), ["compute_75"], False),
        ((9, 0), ["sm_90a"], True),
        ((10, 3), ["sm_100a", "compute_100a"], False),
        (None, ["gfx942"], True),
    ],
)
def test_a_build_runs_on_the_cards_that_its_code_carries_over_to(capability, built, runs):
    assert Device("cuda", "card", capability).runs(built) == runs


def test_missing_kernels_name_the_command_that_mends_it():
    with pytest.raises(InputError, match=r"no kernels for V100 .*--torch-backend cu126 .* torch==[\w.]+$"):
        require_kernels(Device("cuda", "V100", (7, 0)), CUDA_13)


@no_gpu
@pytest.mark.parametrize(
    ("listed", "hidden", "said"),
    [
        ("NVIDIA A100, 8.0, 535.104.05", False, "NVIDIA A100 (compute capability 8.0) with driver 535"),
        ("Failed to initialize NVML: Driver/library version mismatch", False, "restart the machine"),
        ("NVIDIA A100, 8.0, 535.104.05", True, None),
        ("No devices were found", False, None),
    ],
)
def test_the_device_is_named_and_an_unusable_gpu_is_a_warning(
    driver_lists, tmp_path, monkeypatch, caplog, listed, hidden, said
):
    driver_lists(listed)
    if hidden:
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    _, notes = plain_engine(configure(tmp_path, tmp_path / "run", "train.dtype=fp32"))
    assert notes == ["Running on the CPU in fp32, one process."]
    assert said in caplog.text if said else not caplog.text


@pytest.mark.parametrize(
    ("listed", "build"),
    [
        ("", None),
        ("No devices were found", None),
        ("9.0, 580.65.06", None),
        ("12.0, 590.44.01", None),
        ("7.0, 580.65.06", "cu126"),
        ("8.0, 535.104.05", "cu126"),
        ("8.6, 580.65.06\n6.1, 580.65.06", "cu126"),
        ("10.0, 570.133.20", "cu129"),
    ],
)
def test_set_up_picks_a_build_for_the_card_and_its_driver(driver_lists, listed, build):
    driver_lists(listed)
    planned = run("make", "--dry-run", "--always-make", "setup", cwd=ROOT).stdout
    (command,) = [line for line in planned.splitlines() if "'^torch=='" in line]
    if build:
        assert f"--torch-backend {build} " in command
    else:
        assert command == ".venv/bin/pip install --quiet --no-compile $(grep '^torch==' constraints.txt)"


def test_linear_layers_fall_back_in_a_torch_without_the_onednn_operator():
    program = """
import torch
from rlhf.engine.cpu.gradients import GradientBlock
from rlhf.engine.cpu.linear import speed_up_linear_layers

torch.ops.mkldnn = object()
layer, rows = torch.nn.Linear(256, 256), torch.randn(3, 256, requires_grad=True)
expected = layer(rows), *torch.autograd.grad(layer(rows).square().sum(), (rows, layer.weight))
speed_up_linear_layers(layer, GradientBlock(layer))
layer(rows).square().sum().backward()
torch.testing.assert_close((layer(rows), rows.grad, layer.weight.grad), expected)
"""
    done = run(sys.executable, "-c", program)
    assert done.returncode == 0, done.stderr


@pytest.mark.parametrize(
    ("features", "family", "width", "dtype"),
    [
        ({"avx512_bf16": True}, "llama", 576, torch.bfloat16),
        ({"avx512_bf16": True}, "gpt2", 768, torch.float32),
        ({"amx_bf16": True}, "opt", 576, torch.bfloat16),
        ({"avx512_bf16": True}, "llama", 128, torch.float32),
        ({"avx512_f": True}, "llama", 576, torch.float32),
    ],
)
def test_a_cpu_computes_in_bf16_only_with_the_instructions_and_a_model_that_suits_it(
    tmp_path, monkeypatch, features, family, width, dtype
):
    monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: features)
    (tmp_path / "config.json").write_text(f'{{"model_type": "{family}", "hidden_size": {width}}}')
    assert plain_engine(configure(tmp_path, tmp_path / "run", f"actor.model={tmp_path}"))[0].dtype == dtype


@pytest.fixture
def chosen_type(monkeypatch):
    monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: {"avx512_bf16": True})
    common = {"task": "sft", "data": {"path": "rows.jsonl"}}
    return lambda **settings: plain_engine(with_overrides(common | settings))[0].dtype


@no_gpu
def test_the_type_follows_the_trained_model_however_it_is_given(tmp_path, monkeypatch, chosen_type):
    wide, narrow = (LlamaConfig(hidden_size=width, num_hidden_layers=1) for width in (512, 128))
    wide.save_pretrained(tmp_path / "wide")
    narrow.save_pretrained(tmp_path / "narrow")
    with torch.device("meta"):
        loaded = AutoModelForCausalLM.from_config(wide)
    monkeypatch.setenv("HOME", str(tmp_path))
    actor, reward = ({"model": str(tmp_path / name)} for name in ("wide", "narrow"))
    assert [
        chosen_type(actor={"model": loaded}),
        chosen_type(actor={"model": "~/wide"}),
        chosen_type(task="reward", actor=actor, reward=reward),
    ] == [torch.bfloat16, torch.bfloat16, torch.float32]


@no_gpu
@pytest.mark.parametrize("text", ["[]", '{"hidden_size": "wide"}', '{"text_config": 3}'])
def test_a_broken_config_is_left_for_loading_to_name(tmp_path, chosen_type, text):
    (tmp_path / "config.json").write_text(text)
    assert chosen_type(actor={"model": str(tmp_path)}) == torch.float32


@no_gpu
def test_a_run_in_fp32_stays_in_it_on_a_cpu_that_has_bf16(world, tmp_path, monkeypatch):
    config = configure(world, tmp_path, *SMALL, *LORA, "train.steps=1", "eval.answers=0")
    monkeypatch.setattr(torch.cpu, "get_capabilities", dict)
    rlhf.train(config)
    monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: {"avx512_bf16": True})
    monkeypatch.setattr("rlhf.engine.start._WIDTH_FOR_BF16", 0)
    assert plain_engine(config)[0].dtype == torch.bfloat16
    stored = StoredRun(tmp_path)
    assert stored.start(stored.config({}), print)[1].dtype == torch.float32
    with closing((trainer := trainer_for(config, resume=True)).recorder):
        assert trainer.task.engine.dtype == torch.float32
