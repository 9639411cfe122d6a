import json
import shutil
from types import SimpleNamespace

import pytest
import torch
from torch.profiler import profile
from transformers import AutoConfig
from typer.testing import CliRunner

import rlhf
from rlhf.cli.commands import app
from rlhf.config import dump_config, with_overrides
from rlhf.config.schema import LearnerConfig
from rlhf.engine.plain import PlainEngine
from rlhf.models.memory import GB, estimate_disk, estimate_memory
from rlhf.models.outline import Outline
from rlhf.models.tracing import Pass, trace
from rlhf.tasks.inputs import read_inputs, require_disk
from tests.helpers import CPU, configure, function, tiny_model, train_with

SHAPES = {
    "opt": {"hidden_size": 128, "word_embed_proj_dim": 128, "ffn_dim": 512, "init_std": 0.02},
    "qwen2": {"hidden_size": 64, "intermediate_size": 384, "vocab_size": 8000, "tie_word_embeddings": True},
    "neox": {"hidden_size": 64, "intermediate_size": 256},
}


def on(world, tmp_path, family, *overrides):
    """Prompts of one length and answers that run to the limit: the step that the estimate is for."""
    model = tiny_model(world, tmp_path / "model", family, **SHAPES[family])
    model.half().save_pretrained(tmp_path / "model")  # converted on loading, so allocated and not mapped
    prompts = (json.dumps({"prompt": "tell me more " * 40 + f"{number} of them"}) for number in range(20))
    (tmp_path / "prompts.jsonl").write_text("\n".join(prompts))
    return configure(
        world,
        tmp_path / "run",
        f"actor.model={tmp_path / 'model'}",
        function("kind_words"),
        f"data.path={tmp_path / 'prompts.jsonl'}",
        "data.max_prompt_tokens=60",
        "data.overlong=shorten",
        "generation.max_answer_tokens=4",
        "train.batch_size=8",
        "train.steps=2",
        "guards.enabled=false",
        "guards.probe_answers=4",
        *overrides,
    )


def peak_bytes(profiler):
    """By address, since the profiler also reports frees of what an earlier test's profile saw allocated."""
    pending, changes = list(profiler.profiler.kineto_results.experimental_event_tree()), []
    while pending:
        event = pending.pop()
        pending += event.children
        if hasattr(fields := event.extra_fields, "alloc_size"):
            changes.append((event.start_time_ns, fields.ptr, fields.alloc_size))
    live, total, peak = {}, 0, 0
    for _, address, size in sorted(changes):
        total -= live.pop(address, 0)
        if size > 0:
            live[address] = size
            total += size
            peak = max(peak, total)
    return peak


def size_gb(folder, pattern):
    return sum(path.stat().st_size for path in folder.glob(pattern)) / GB


@pytest.mark.parametrize(
    ("family", "dtype", "overrides"),
    [
        ("opt", torch.float32, ["actor.ema=true"]),
        ("opt", torch.bfloat16, ["algorithm=grpo", "group.size=4", "train.micro_batch_tokens=200"]),
        (
            "opt",
            torch.float32,
            ["actor.lora_rank=4", "train.micro_batch_tokens=70", "guards.probe_answers=16"],
        ),
        ("qwen2", torch.bfloat16, ["actor.lora_rank=4"]),
        ("opt", torch.float32, ["actor.lora_rank=4", "actor.quantize=nf4", "train.micro_batch_tokens=70"]),
        ("qwen2", torch.float32, ["actor.gradient_checkpointing=true", "critic.gradient_checkpointing=true"]),
        ("neox", torch.float32, []),
    ],
)
def test_the_estimate_is_near_what_a_run_allocates_and_writes(
    world, tmp_path, monkeypatch, family, dtype, overrides
):
    monkeypatch.setenv("HF_DEACTIVATE_ASYNC_LOAD", "1")  # the profiler sees only this thread
    config = on(world, tmp_path, family, *overrides)
    estimate = estimate_memory(config, dtype, "cpu", 1, 60)
    with profile(profile_memory=True) as profiler:
        train_with(config, lambda *_: None, engine=PlainEngine(config.train, CPU, dtype))
    peak = peak_bytes(profiler)
    assert estimate.peak_gb - estimate.tokenizer_gb == pytest.approx(peak / GB, rel=0.2)
    run = tmp_path / "run"
    assert estimate.checkpoint_gb == pytest.approx(size_gb(run, "*/step-000002/tensors-*"), rel=0.15)
    assert estimate.export_gb == pytest.approx(size_gb(run, "*/*.safetensors"), rel=0.05)


def enlarged(world, tmp_path, *overrides, **shape):
    """A config that the saved weights do not match, so that loading them is an error."""
    config = on(world, tmp_path, "qwen2", *overrides)
    path = tmp_path / "model" / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | shape))
    return config


@pytest.mark.parametrize(
    ("family", "lora_rank", "recompute", "accumulates"),
    [("llama", 0, False, False), ("llama", 0, True, False), ("gpt2", 2, True, True), ("opt", 2, False, True)],
)
def test_three_layers_stand_for_all(tmp_path, monkeypatch, family, lora_rank, recompute, accumulates):
    shape = {"hidden_size": 512, "num_attention_heads": 4, "num_hidden_layers": 7, "vocab_size": 4000}
    AutoConfig.for_model(family, **shape).save_pretrained(tmp_path)
    model = Outline.of(str(tmp_path), has_logits=True).trained_as(LearnerConfig(lora_rank=lora_rank))
    given = model, Pass(2, 500, 400, accumulates, False, False), torch.bfloat16, False, True, recompute
    quickly = trace.__wrapped__(*given)
    monkeypatch.setattr("rlhf.models.tracing._TRACED_LAYERS", 7)
    assert quickly == pytest.approx(trace.__wrapped__(*given), rel=0.02)


def check_of(config, tmp_path, *arguments):
    (tmp_path / "run.yaml").write_text(dump_config(config))
    done = CliRunner().invoke(app, ["check", str(tmp_path / "run.yaml"), *arguments])
    assert done.exit_code == 0, done.output
    return done.stdout


def test_check_gives_an_estimate_for_models_that_it_cannot_hold(world, tmp_path):
    config = enlarged(world, tmp_path, intermediate_size=2**34)
    checked = json.loads(check_of(config, tmp_path, "--json"))
    assert checked["estimate"]["memory_gb"] > checked["estimate"]["device_memory_gb"]
    assert checked["estimate"]["settings_to_fit"] is None and checked["reward"] is None
    assert "not checked" in checked["unchecked"]
    assert "does not fit" in check_of(config, tmp_path)


def test_check_names_the_settings_that_make_a_run_fit(world, tmp_path, monkeypatch):
    config = on(world, tmp_path, "qwen2")
    needed = estimate_memory(config, torch.float32, "cpu", 1, 60).peak_gb * GB
    monkeypatch.setattr("psutil.virtual_memory", lambda: SimpleNamespace(total=needed / 2, available=0))
    remedies = json.loads(check_of(config, tmp_path, "--json"))["estimate"]["settings_to_fit"]
    assert "actor.lora_rank=16" in remedies
    assert json.loads(check_of(config, tmp_path, *remedies, "--json"))["estimate"]["settings_to_fit"] == []


def test_zero_stages_divide_what_they_shard(world, tmp_path):
    def at(stage):
        config = on(world, tmp_path, "qwen2", f"actor.zero_stage={stage}", f"critic.zero_stage={stage}")
        return estimate_memory(config, torch.float32, "cuda", 4, 60)

    whole, first, second = at(0), at(1), at(2)
    assert first.optimizer_gb == pytest.approx(whole.optimizer_gb * 1.5 / 4)  # with the master weights
    assert (first.gradients_gb, 4 * second.gradients_gb) == pytest.approx((whole.gradients_gb,) * 2)


def test_a_model_that_routes_to_experts_gets_an_estimate(world, tmp_path):
    config = enlarged(world, tmp_path, model_type="mixtral", num_local_experts=4)
    assert estimate_memory(config, torch.float32, "cpu", 1, 60).activations_gb > 0


def test_too_little_disk_is_refused_before_loading_and_a_resumed_run_counts_what_it_holds(world, tmp_path):
    free = shutil.disk_usage(tmp_path).free
    config = enlarged(world, tmp_path, intermediate_size=free // 10_000)
    with pytest.raises(rlhf.InputError, match=r"GB free.*output_dir"):
        rlhf.train(config)
    assert not (tmp_path / "run").exists()
    (tmp_path / "run" / "checkpoints").mkdir(parents=True)
    for number in range(4):
        with (tmp_path / "run" / "checkpoints" / f"{number}.safetensors").open("wb") as sparse:
            sparse.truncate(free)
    require_disk(read_inputs(config, print), tmp_path / "run")


def test_a_reward_model_with_lora_needs_no_disk_for_copies_of_its_trunk(world, tmp_path):
    data = {"path": str(world / "prompts.jsonl")}
    whole, adapted = (
        estimate_disk(
            with_overrides(
                {"task": "reward", "reward": {"model": str(world / "actor"), **lora}, "data": data}, []
            )
        )
        for lora in ({}, {"lora_rank": 1})
    )
    assert whole.trained_weights == whole.whole_model > 10 * adapted.trained_weights
