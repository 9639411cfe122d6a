"""The models, prompts and settings that the speed benchmarks share."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from transformers import AutoConfig, AutoModelForSequenceClassification, AutoTokenizer

from benchmarks import shapes
from benchmarks.measuring import quieten
from benchmarks.timing import in_fresh_process
from rlhf.config.data import DataConfig
from rlhf.data.prompt import Prompt
from rlhf.data.prompts import load_prompts

BATCH = 8
_SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"


@dataclass(frozen=True)
class Workload:
    opt_shape: str | None
    """None is SmolLM2 with its trained weights, which ends its own answers."""
    answer_tokens: int
    lora_rank: int = 0
    """For the actor: TRL's trainer has no LoRA for the critic."""


WORKLOADS = {
    "opt-125m": Workload("125m", 64),
    "natural": Workload(None, 256),
    "natural-lora": Workload(None, 256, lora_rank=16),
    "tiny": Workload("tiny", 8),
}


@dataclass(frozen=True)
class Job:
    """A workload whose files are written."""

    workload: Workload
    folder: Path
    actor: str
    reward: str
    prompts: list[list[int]]

    @classmethod
    def prepare(cls, workload: Workload, prompts_file: Path, folder: Path) -> "Job":
        actor, reward = in_fresh_process(_write_models, workload, folder)
        batch = _typical_batch(_by_length(prompts_file, actor))
        shapes.write_prompts([prompt.text for prompt in batch], folder / "prompts.jsonl")
        as_we_read_them = _by_length(folder / "prompts.jsonl", actor)
        return cls(workload, folder, actor, reward, [prompt.tokens for prompt in as_we_read_them])

    def settings(self, steps: int) -> dict[str, Any]:
        return {
            "output_dir": str(self.folder / "ours"),
            "actor": {"model": self.actor, "lora_rank": self.workload.lora_rank},
            "reward": {"model": self.reward},
            "data": {"path": str(self.folder / "prompts.jsonl"), "held_out": 0},
            "generation": {"max_answer_tokens": self.workload.answer_tokens},
            "train": {"steps": steps, "batch_size": BATCH, "dtype": "fp32"},
        }

    def operations(self, mean_answer_tokens: float) -> float:
        """A step's, in the weight matrices and with no padding. A trained weight takes three passes."""
        config = AutoConfig.from_pretrained(self.actor)
        with torch.device("meta"):
            trunk = AutoModelForSequenceClassification.from_config(config).base_model
        linear = (layer for layer in trunk.modules() if isinstance(layer, torch.nn.Linear))
        in_trunk, in_head = (
            sum(layer.weight.numel() for layer in linear),
            config.vocab_size * config.hidden_size,
        )
        with_logits = 2 + (2 if self.workload.lora_rank else 3)  # sampling, reference, actor
        without_logits = 1 + 3  # reward, critic
        answer_tokens = BATCH * mean_answer_tokens
        tokens = sum(map(len, self.prompts)) + answer_tokens
        return 2 * (
            (with_logits + without_logits) * in_trunk * tokens + with_logits * in_head * answer_tokens
        )


def _write_models(workload: Workload, folder: Path) -> tuple[str, str]:
    quieten()
    if workload.opt_shape:
        shapes.write_actor(workload.opt_shape, folder / "actor")
        shapes.write_classifier(workload.opt_shape, folder / "reward")
        return str(folder / "actor"), str(folder / "reward")
    torch.manual_seed(0)
    reward = AutoModelForSequenceClassification.from_pretrained(_SMOL, num_labels=1, dtype=torch.float32)
    reward.save_pretrained(folder / "reward")
    AutoTokenizer.from_pretrained(_SMOL).save_pretrained(folder / "reward")
    return _SMOL, str(folder / "reward")


def _by_length(prompts_file: Path, actor: str) -> list[Prompt]:
    data = DataConfig(path=str(prompts_file), held_out=0, max_prompt_tokens=256)
    prompts = load_prompts(data, AutoTokenizer.from_pretrained(actor), 0).train
    return sorted(prompts, key=lambda prompt: len(prompt.tokens))


def _typical_batch(by_length: list[Prompt]) -> list[Prompt]:
    """The lengths that a random batch has on average. Every step of both trainers gets these prompts."""
    return [by_length[(index + 1) * len(by_length) // (BATCH + 1)] for index in range(BATCH)]
