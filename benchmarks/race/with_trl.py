"""Trains an entry with TRL's GRPOTrainer. Overrides are fields of its GRPOConfig."""

from typing import Any

import torch
import yaml
from datasets import Dataset
from peft import LoraConfig
from transformers import TrainerCallback
from trl import GRPOConfig, GRPOTrainer

from benchmarks.race.entry import Entry


class Marks(TrainerCallback):
    def __init__(self, entry: Entry) -> None:
        self._entry = entry

    def on_step_end(self, args: Any, state: Any, control: Any, model: Any, **_: Any) -> None:
        if folder := self._entry.mark(state.global_step):
            model.save_pretrained(folder)
        control.should_training_stop = state.global_step >= self._entry.steps


def train(entry: Entry) -> None:
    task = entry.task
    pairs = (override.split("=", 1) for override in entry.overrides)
    settings = GRPOConfig(
        entry.folder,
        seed=entry.seed,
        max_steps=task.steps,
        learning_rate=task.learning_rate,
        per_device_train_batch_size=task.batch_size,
        num_generations=task.group_size,
        max_completion_length=task.max_answer_tokens,
        temperature=task.temperature,
        model_init_kwargs={"dtype": torch.float32},
        bf16=False,
        use_cpu=not torch.cuda.is_available(),
        save_strategy="no",
        **{key: yaml.safe_load(value) for key, value in pairs},
    )
    # The layers and the scale that ours adapts by default.
    rank = task.lora_rank
    adapters = LoraConfig(r=rank, lora_alpha=rank, target_modules="all-linear", task_type="CAUSAL_LM")
    trainer = GRPOTrainer(
        entry.model,
        task.reward,
        settings,
        Dataset.from_list(task.training_rows()),
        callbacks=[Marks(entry)],
        peft_config=adapters if rank else None,
    )
    trainer.train()
    trainer.save_model(str(entry.weights(entry.steps)))


if __name__ == "__main__":
    train(Entry.from_command_line())
