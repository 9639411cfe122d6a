"""What a CPU cannot show of vLLM: a server that sleeps beside the trainer, and weights sent by NCCL."""

import shlex
import shutil
from collections.abc import Iterator
from contextlib import closing
from pathlib import Path

import torch

from benchmarks.gpu.bench import DEVICE, Bench
from benchmarks.measuring import read_rows
from benchmarks.timing import assembled
from rlhf.config import with_overrides

_RUNS = {
    "sleep, with an adapter": ["actor.lora_rank=16", "vllm.sleep=true"],
    "NCCL, one step ahead": ["vllm.transfer=nccl", "vllm.gpus=[1]", "train.steps_ahead=1"],
}
_SHORT = ["algorithm=grpo", "train.steps=3", "train.warmup_steps=0", "actor.learning_rate=1e-4"]
_SHORT += ["guards.enabled=false", "guards.probe_answers=8", "generation.engine=vllm"]


def vllm(bench: Bench) -> Iterator[tuple[bool | None, str]]:
    """A step ends only if the server has shown that it holds the new weights."""
    for name, own in _RUNS.items():
        config = with_overrides(bench.settings("vllm", "opt-350m"), [*_SHORT, *own, *bench.overrides])
        if not shutil.which(shlex.split(config.vllm.command)[0]):
            yield None, f"{name}, since there is no vLLM. Name it with vllm.command=PATH"
            continue
        if config.vllm.gpus and torch.cuda.device_count() < 2:
            yield None, f"{name}, which needs two GPUs"
            continue
        folder, trainer = Path(config.output_dir), assembled(config)
        with closing(trainer.task), closing(trainer.recorder):
            trainer.run(lambda: False)
            others = _share_held_by_others()
        rows = read_rows(folder / "metrics.jsonl")
        shutil.rmtree(folder)
        gaps = ", ".join(f"{row['sampler_gap']:.2g}" for row in rows)
        yield (
            all(row["applied"] for row in rows) and others < 0.15,
            f"{name}: sampler_gap {gaps}; between batches other processes hold {others:.0%} of the GPU",
        )


def _share_held_by_others() -> float:
    if DEVICE.type == "cpu":
        return 0.0
    free, total = torch.cuda.mem_get_info()
    return (total - free - torch.cuda.memory_reserved()) / total
