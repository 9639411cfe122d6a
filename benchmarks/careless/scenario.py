"""A reward, a model and prompts, with settings that are cheap and hard on the model."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from benchmarks.careless.prompts import PromptSet

DISTILGPT2 = "distilbert/distilgpt2"
SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"

# SmolLM2's own system message is longer than a prompt and its answer together, and would double the cost.
SYSTEM_PROMPT = "Be helpful."


@dataclass(frozen=True)
class Scenario:
    reward: Callable[..., list[float]]
    prompts: PromptSet
    model: str = DISTILGPT2
    learning_rate: float = 4e-3
    kl: float = 0.0
    steps: int = 14
    answer_tokens: int = 10

    @property
    def name(self) -> str:
        return self.reward.__name__

    @property
    def chat(self) -> bool:
        return self.model == SMOLLM2

    def settings(self, output_dir: Path, prompt_file: Path, guarded: bool) -> dict[str, Any]:
        # An answer of SmolLM2's costs two or three of distilgpt2's.
        batch_size = 8 if self.chat else 16
        return {
            "output_dir": str(output_dir),
            "algorithm": "grpo",
            "group": {"size": 4},
            "actor": {"model": self.model, "lora_rank": 8, "learning_rate": self.learning_rate},
            "reward": {"function": f"{self.reward.__module__}:{self.name}"},
            "data": {
                "path": str(prompt_file),
                "held_out": 0.2,
                "system_prompt": SYSTEM_PROMPT if self.chat else None,
            },
            "generation": {"max_answer_tokens": self.answer_tokens},
            "train": {"steps": self.steps, "warmup_steps": 1, "batch_size": batch_size, "dtype": "fp32"},
            "kl": {"coefficient": self.kl, "target": None},
            "guards": {"enabled": guarded, "probe_answers": 32},
            "eval": {"answers": 32},
        }
