"""The models, prompts and settings that the speed benchmarks share."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from transformers import AutoConfig, AutoModelForSequenceClassification, AutoTokenizer

from benchmarks import shapes
from benchmarks.surface_rewards import long_words
from rlhf.config.data import DataConfig
from rlhf.config.schema import LearnerConfig
from rlhf.data.prompt import Prompt
from rlhf.data.prompts import load_prompts

_SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
_POOL = 512
"""Prompts in a job's file: enough that the judge's do not repeat, which would make them cheaper."""


@dataclass(frozen=True)
class Workload:
    opt_shape: str | None
    """None is SmolLM2 with its trained weights, which ends its own answers."""
    answer_tokens: int
    lora_rank: int = 0
    """Our critic follows the actor. TRL's trainer has no LoRA for its critic."""
    group: int = 1
    """Above 1 it is GRPO, with a function as its reward."""
    prompts: int = 8
    """In a step."""
    prompt_tokens: int | None = None
    """The length that the prompts are nearest to. None takes them as they come."""

    @property
    def answers(self) -> int:
        return self.prompts * self.group


WORKLOADS = {
    "opt-125m": Workload("125m", 64),
    "natural": Workload(None, 256),
    "natural-lora": Workload(None, 256, lora_rank=16),
    "grpo": Workload(None, 32, group=8, prompts=2, prompt_tokens=150),
    "tiny": Workload("tiny", 8),
    "tiny-grpo": Workload("tiny", 8, group=4, prompts=2, prompt_tokens=20),
}


@dataclass(frozen=True)
class Job:
    """A workload whose files are written."""

    workload: Workload
    folder: Path
    actor: str
    reward: str | None
    pool: list[Prompt]
    """By length."""

    @classmethod
    def prepare(cls, workload: Workload, prompts_file: Path, folder: Path) -> "Job":
        actor, reward = _write_models(workload, folder)
        prompts = _by_length(prompts_file, actor)
        if wanted := workload.prompt_tokens:
            prompts = sorted(prompts, key=lambda prompt: abs(len(prompt.tokens) - wanted))[:_POOL]
        shapes.write_prompts([prompt.text for prompt in _quantiles(prompts, _POOL)], folder / "prompts.jsonl")
        return cls(workload, folder, actor, reward, _by_length(folder / "prompts.jsonl", actor))

    @property
    def prompts(self) -> list[Prompt]:
        """A step's, with the lengths that a random batch has on average."""
        return _quantiles(self.pool, self.workload.prompts)

    def settings(self, steps: int, dtype: str) -> dict[str, Any]:
        workload = self.workload
        rate = LearnerConfig(lora_rank=workload.lora_rank).rate  # a fixed one, as TRL has
        return {
            "output_dir": str(self.folder / "ours"),
            **({"algorithm": "grpo", "group": {"size": workload.group}} if workload.group > 1 else {}),
            "actor": {"model": self.actor, "lora_rank": workload.lora_rank, "learning_rate": rate},
            "reward": {"model": self.reward} if self.reward else {"function": long_words},
            "data": {"path": str(self.folder / "prompts.jsonl")},
            "generation": {"max_answer_tokens": workload.answer_tokens},
            "train": {"steps": steps, "batch_size": workload.answers, "dtype": dtype},
        }

    def operations(self, mean_answer_tokens: float) -> float:
        """A step's, in the weight matrices, with no padding and each prompt once."""
        config = AutoConfig.from_pretrained(self.actor)
        with torch.device("meta"):
            trunk = AutoModelForSequenceClassification.from_config(config).base_model
        in_trunk = sum(
            layer.weight.numel() for layer in trunk.modules() if isinstance(layer, torch.nn.Linear)
        )
        in_head = config.vocab_size * config.hidden_size
        training = 2 if self.workload.lora_rank else 3
        with_logits = 2 + training  # sampling, reference, actor
        without_logits = 1 + training if self.reward else 0  # reward, critic
        answer_tokens = self.workload.answers * mean_answer_tokens
        tokens = sum(len(prompt.tokens) for prompt in self.prompts) + answer_tokens
        return 2 * (
            (with_logits + without_logits) * in_trunk * tokens + with_logits * in_head * answer_tokens
        )


def _write_models(workload: Workload, folder: Path) -> tuple[str, str | None]:
    actor, reward = _SMOL, folder / "reward"
    if workload.opt_shape:
        actor = str(folder / "actor")
        shapes.write_actor(workload.opt_shape, Path(actor))
    if workload.group > 1:
        return actor, None
    if workload.opt_shape:
        shapes.write_classifier(workload.opt_shape, reward)
    else:
        torch.manual_seed(0)
        model = AutoModelForSequenceClassification.from_pretrained(_SMOL, num_labels=1, dtype=torch.float32)
        model.save_pretrained(reward)
        AutoTokenizer.from_pretrained(_SMOL).save_pretrained(reward)
    return actor, str(reward)


def _by_length(prompts_file: Path, actor: str) -> list[Prompt]:
    data = DataConfig(path=str(prompts_file), held_out=0, max_prompt_tokens=256)
    prompts = load_prompts(data, AutoTokenizer.from_pretrained(actor), 0).train
    return sorted(prompts, key=lambda prompt: len(prompt.tokens))


def _quantiles(prompts: list[Prompt], count: int) -> list[Prompt]:
    return [prompts[(index + 1) * len(prompts) // (count + 1)] for index in range(count)]
