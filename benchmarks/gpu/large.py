"""The paths of large runs: long answers, weights in 4 bits, and experts."""

import importlib.util
import shutil
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

import torch
from safetensors.torch import load_file

import rlhf
from benchmarks.gpu.bench import DEVICE, Bench
from benchmarks.gpu.paths import Actor
from benchmarks.gpu.runs import LORA, timed_steps
from benchmarks.measuring import read_rows
from rlhf.config import with_overrides
from rlhf.models.batch import Span
from rlhf.models.logits import cross_entropy

_BRIEF = ["train.steps=2", "train.warmup_steps=0", "guards.probe_answers=4"]
_GRPO = ["algorithm=grpo", "group.size=4"]


def long_answers(bench: Bench) -> Iterator[tuple[bool, str]]:
    yield _gradient_in_blocks(bench, 1100 if bench.tiny else 4096)
    long = [f"generation.max_answer_tokens={48 if bench.tiny else 4096}", "generation.top_k=50"]
    lean = ["actor.lora_rank=16", "actor.gradient_checkpointing=true"]
    yield timed_steps(bench, "qwen-1.5b", bench.dtypes[-1], [*_BRIEF, *_GRPO, *lean, *long], "long answers")


def _gradient_in_blocks(bench: Bench, length: int) -> tuple[bool, str]:
    actor = Actor(bench.model("qwen-1.5b"), bench.dtypes[-1]).placed
    tokens = [token for prompt in bench.prompts(length) for token in prompt][: length + 1]
    batch, read = actor.module.batch([Span(tokens[:-1], 0)]), cross_entropy(tokens[1:], DEVICE)

    def gradient(losses: torch.Tensor) -> torch.Tensor:
        parts = torch.autograd.grad(losses.sum(), list(actor.module.parameters()))
        return torch.cat([part.to_dense().flatten() for part in parts])

    whole = gradient(read(actor(batch), slice(length)))
    drift = float(gradient(actor(replace(batch, read=read))).dist(whole) / whole.norm())
    return drift < 0.05, f"{length:,} tokens: the gradient in blocks is {drift:.1e} from that of whole logits"


def qlora(bench: Bench) -> Iterator[tuple[bool | None, str]]:
    if importlib.util.find_spec("bitsandbytes") is None:
        yield None, "bitsandbytes is not installed"
        return
    for dtype in bench.dtypes:
        yield timed_steps(bench, "qwen-1.5b", dtype, [*_BRIEF, *LORA, "actor.quantize=nf4"], "QLoRA")


def experts(bench: Bench) -> Iterator[tuple[bool, str]]:
    short = [*_BRIEF, *_GRPO, f"generation.max_answer_tokens={bench.length // 4}", "guards.enabled=false"]
    adapted = ["actor.lora_rank=16", "actor.lora_experts=true"]
    for way, more in {"all weights": [], "LoRA": adapted}.items():
        overrides = [*short, "actor.learning_rate=1e-5", *more, *bench.overrides]
        config = with_overrides(bench.settings("experts", "mixtral-0.5b"), overrides)
        folder = rlhf.train(config).output_dir
        first = read_rows(folder / "metrics.jsonl")[0]
        before, after = (
            load_file(Path(own, "model.safetensors")) for own in (config.actor.model, folder / "actor")
        )
        moved = [not before[name].equal(after[name]) for name in before if ".experts." in name]
        shutil.rmtree(folder)
        yield (
            abs(first["kl"]) < 0.05 and sum(moved) > len(moved) / 2,
            f"{way}: first KL {first['kl']:.1e}; {sum(moved)} of the experts' {len(moved)} tensors moved",
        )
