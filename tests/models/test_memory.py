import json
from itertools import accumulate

import pytest
import torch
from torch.profiler import profile

from rlhf.engine.plain import PlainEngine
from rlhf.models.memory import GB, estimate_memory
from tests.helpers import CPU, configure, function, tiny_model, train_with

SHAPES = {
    "opt": {"hidden_size": 128, "word_embed_proj_dim": 128, "ffn_dim": 512, "init_std": 0.02},
    "qwen2": {"hidden_size": 64, "intermediate_size": 384, "vocab_size": 8000, "tie_word_embeddings": True},
    "neox": {"hidden_size": 64, "intermediate_size": 256},
}


def on(world, tmp_path, family, *overrides):
    """Prompts of one length and answers that run to the limit: the step that the estimate is for."""
    model = tiny_model(world, tmp_path / "model", family, num_hidden_layers=4, **SHAPES[family])
    model.half().save_pretrained(tmp_path / "model")  # converted on loading, so allocated and not mapped
    prompts = (json.dumps({"prompt": f"{number} " + "tell me more " * 40}) for number in range(20))
    (tmp_path / "prompts.jsonl").write_text("\n".join(prompts))
    return configure(
        world,
        tmp_path / "run",
        f"actor.model={tmp_path / 'model'}",
        function("kind_words"),
        f"data.path={tmp_path / 'prompts.jsonl'}",
        "data.max_prompt_tokens=60",
        "data.overlong=shorten",
        "generation.max_answer_tokens=6",
        "train.batch_size=8",
        "train.steps=2",
        "guards.enabled=false",
        "guards.probe_answers=8",
        *overrides,
    )


def folder_gb(*folders):
    return sum(path.stat().st_size for folder in folders for path in folder.glob("*.safetensors")) / GB


@pytest.mark.parametrize(
    ("family", "dtype", "overrides"),
    [
        ("opt", torch.float32, ["actor.ema=true"]),
        ("opt", torch.bfloat16, ["train.micro_batch_tokens=600"]),
        (
            "opt",
            torch.float32,
            ["actor.lora_rank=4", "train.micro_batch_tokens=70", "guards.probe_answers=32"],
        ),
        ("qwen2", torch.bfloat16, []),
        ("qwen2", torch.bfloat16, ["actor.lora_rank=4"]),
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
    events = [event for event in profiler.profiler.kineto_results.events() if event.name() == "[memory]"]
    peak = max(accumulate(event.nbytes() for event in sorted(events, key=lambda event: event.start_ns())))
    assert estimate.peak_gb == pytest.approx(peak / GB, rel=0.2)
    run = tmp_path / "run"
    assert estimate.checkpoint_gb == pytest.approx(folder_gb(run / "checkpoints/step-000002"), rel=0.15)
    assert estimate.export_gb == pytest.approx(folder_gb(*run.glob("actor*"), run / "critic"), rel=0.05)
