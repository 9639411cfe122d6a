"""Our PPO step beside TRL's, in turn, on the same prompts. Needs the `benchmark` extra.

python -m benchmarks.speed PROMPTS_FILE [--workloads opt-125m natural natural-lora] [--steps 3]

Both train in fp32 with one epoch and one minibatch, on a GPU if there is one. The first step is not counted.
"""

import argparse
import tempfile
from dataclasses import dataclass
from pathlib import Path
from statistics import fmean

import torch
from transformers import AutoConfig, AutoModelForSequenceClassification, AutoTokenizer

from benchmarks import shapes
from benchmarks.measuring import quieten
from benchmarks.timing import Timings, in_fresh_process, now, time_our_steps
from benchmarks.trl_ppo import time_trl_steps
from rlhf.config.data import DataConfig
from rlhf.config.schema import GuardsConfig
from rlhf.data.prompt import Prompt
from rlhf.data.prompts import load_prompts

BATCH = 8
SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"


@dataclass(frozen=True)
class Workload:
    opt_shape: str | None
    answer_tokens: int
    lora_rank: int = 0
    """For the actor: TRL's trainer has no LoRA for the critic."""


WORKLOADS = {
    "opt-125m": Workload("125m", 64),
    "natural": Workload(None, 96),
    "natural-lora": Workload(None, 96, lora_rank=16),
    "tiny": Workload("tiny", 8),
}


def write_models(workload: Workload, folder: Path) -> tuple[str, str]:
    if workload.opt_shape:
        shapes.write_actor(workload.opt_shape, folder / "actor")
        shapes.write_classifier(workload.opt_shape, folder / "reward")
        return str(folder / "actor"), str(folder / "reward")
    torch.manual_seed(0)
    reward = AutoModelForSequenceClassification.from_pretrained(SMOL, num_labels=1, dtype=torch.float32)
    reward.save_pretrained(folder / "reward")
    AutoTokenizer.from_pretrained(SMOL).save_pretrained(folder / "reward")
    return SMOL, str(folder / "reward")


def typical_batch(prompts_file: Path, actor: str) -> list[Prompt]:
    """The lengths that a random batch has on average. Every step of both trainers gets these prompts."""
    data = DataConfig(path=str(prompts_file), held_out=0, max_prompt_tokens=256)
    prompts = sorted(
        load_prompts(data, AutoTokenizer.from_pretrained(actor), 0).train, key=lambda p: len(p.tokens)
    )
    return [prompts[(index + 1) * len(prompts) // (BATCH + 1)] for index in range(BATCH)]


def matmul_rate() -> float:
    """Operations a second, at its best."""
    size = 8192 if torch.cuda.is_available() else 1536
    matrix = torch.randn(size, size, device="cuda" if torch.cuda.is_available() else "cpu")
    seconds = []
    for _ in range(10):
        start = now()
        matrix @ matrix
        seconds.append(now() - start)
    return 2 * size**3 / min(seconds)


def operations(actor: str, workload: Workload, prompt_tokens: int, answer_tokens: float) -> float:
    """In the weight matrices, with no padding: sampling, reference, reward, and both learners' updates."""
    config = AutoConfig.from_pretrained(actor)
    with torch.device("meta"):
        trunk = AutoModelForSequenceClassification.from_config(config).base_model
    weights = sum(layer.weight.numel() for layer in trunk.modules() if isinstance(layer, torch.nn.Linear))
    actor_passes = 2 if workload.lora_rank else 3
    in_trunks = (3 + 3 + actor_passes) * weights * (prompt_tokens + answer_tokens)
    return 2 * (in_trunks + (2 + actor_passes) * config.vocab_size * config.hidden_size * answer_tokens)


def describe(name: str, timings: Timings) -> list[float]:
    counted = timings.steps[1:]
    phases = ", ".join(f"{p} {fmean(step[p] for step in counted):.1f}" for p in counted[0] if p != "step")
    seconds = [step["step"] for step in counted]
    print(
        f"  {name}: {fmean(seconds):.1f} s a step ({min(seconds):.1f} to {max(seconds):.1f}), "
        f"peak {timings.peak_gb:.2f} GB, answers of {fmean(timings.answer_tokens[1:]):.0f} tokens"
        f"\n    {phases}",
        flush=True,
    )
    return seconds


def compare(name: str, prompts_file: Path, steps: int, folder: Path, ours_only: bool) -> None:
    workload = WORKLOADS[name]
    actor, reward = in_fresh_process(write_models, workload, folder)
    batch = typical_batch(prompts_file, actor)
    shapes.write_prompts([prompt.text for prompt in batch], folder / "prompts.jsonl")
    tokens = [prompt.tokens for prompt in batch]
    print(f"{name}: prompts of {[len(row) for row in tokens]} tokens", flush=True)
    settings = {
        "output_dir": str(folder / "ours"),
        "actor": {"model": actor, "lora_rank": workload.lora_rank},
        "reward": {"model": reward},
        "data": {"path": str(folder / "prompts.jsonl"), "held_out": 0},
        "generation": {"max_answer_tokens": workload.answer_tokens},
        "train": {"steps": steps + 1, "batch_size": BATCH, "dtype": "fp32"},
    }
    ours = in_fresh_process(time_our_steps, settings, [])
    our_seconds = describe("ours", ours)
    periodic = (ours.probe_seconds + ours.save_seconds) / GuardsConfig().probe_every
    work = operations(actor, workload, sum(map(len, tokens)), BATCH * fmean(ours.answer_tokens[1:]))
    rate = matmul_rate()
    print(f"    probe {ours.probe_seconds:.1f} s, save {ours.save_seconds:.1f} s: {periodic:.1f} s a step")
    print(f"    {work / 1e12:.2f} TFLOP: {work / fmean(our_seconds) / rate:.0%} of {rate / 1e9:.0f} GFLOPS")
    if ours_only:
        return
    arguments = (actor, reward, tokens, workload.answer_tokens, workload.lora_rank, steps + 1, folder / "trl")
    theirs = in_fresh_process(time_trl_steps, *arguments)
    their_seconds = describe("TRL", theirs)
    charged = [seconds + periodic for seconds in our_seconds]
    print(
        f"  {fmean(their_seconds) / fmean(charged):.2f}× as fast, probes and checkpoints included "
        f"({min(their_seconds) / max(charged):.2f} to {max(their_seconds) / min(charged):.2f}), "
        f"in {ours.peak_gb / theirs.peak_gb:.2f}× the memory",
        flush=True,
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("prompts", type=Path)
    parser.add_argument("--workloads", nargs="+", choices=WORKLOADS, default=list(WORKLOADS)[:3])
    parser.add_argument("--steps", type=int, default=3)
    parser.add_argument("--ours-only", action="store_true")
    arguments = parser.parse_args()
    quieten()
    for name in arguments.workloads:
        with tempfile.TemporaryDirectory() as scratch:
            compare(name, arguments.prompts, arguments.steps, Path(scratch), arguments.ours_only)


if __name__ == "__main__":
    main()
