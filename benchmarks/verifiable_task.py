"""Held-out accuracy on the task of configs/grpo-135m.yaml, after our GRPO or after TRL's.

python -m benchmarks.verifiable_task start|ours|trl [key.path=value ...]

Both sides get the config's prompts, answers a step, LoRA and learning rate, and otherwise their own defaults.
Accuracy is sampled with plain transformers, on the last fifth of the prompts, which neither side sees.
"""

import json
import re
import sys
import tempfile
from pathlib import Path
from statistics import fmean, stdev
from typing import Any

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import rlhf
from benchmarks.measuring import quieten
from rlhf.config import load_config, with_overrides

CONFIG = Path(__file__).parent.parent / "configs" / "grpo-135m.yaml"
ANSWERS_A_PROMPT = 2


def is_right(completions: list[str], owner: list[str], **_: object) -> list[float]:
    """TRL does not end an answer at our stop tokens, so its text is cut there."""
    said = (re.split(r"[.,\n]", text)[0].strip() for text in completions)
    return [float(name == right) for name, right in zip(said, owner, strict=True)]


def train_ours(config: rlhf.Config, rows: list[dict[str, str]], folder: Path) -> Any:
    changes = {"output_dir": str(folder / "run"), "data.path": rows, "data.held_out": 0, "eval.answers": 0}
    show = [lambda row: print(row["step"], row["reward"], flush=True)]
    result = rlhf.train(with_overrides(config.model_dump(exclude_unset=True), changes), callbacks=show)
    print(f"Exit {result.exit_code}. {result.message}", *result.events, sep="\n")
    return AutoModelForCausalLM.from_pretrained(folder / "run" / "actor")


def train_trl(config: rlhf.Config, rows: list[dict[str, str]], folder: Path) -> Any:
    from datasets import Dataset
    from peft import LoraConfig
    from trl import GRPOConfig, GRPOTrainer

    settings = GRPOConfig(
        str(folder),
        seed=config.seed,
        max_steps=config.train.steps,
        learning_rate=config.actor_learning_rate,
        lr_scheduler_type=config.train.schedule,
        warmup_steps=config.train.warmup_steps,
        per_device_train_batch_size=config.train.batch_size,
        num_generations=config.group.size,
        max_completion_length=config.generation.max_answer_tokens,
        temperature=config.generation.temperature,
        model_init_kwargs={"dtype": torch.float32},
        save_strategy="no",
        report_to="none",
        use_cpu=True,
        bf16=False,
        gradient_checkpointing=False,
        disable_tqdm=True,
    )
    rank = config.actor.lora_rank
    adapters = LoraConfig(r=rank, lora_alpha=rank, target_modules="all-linear", task_type="CAUSAL_LM")
    trainer = GRPOTrainer(
        config.actor.model, is_right, settings, Dataset.from_list(rows), peft_config=adapters
    )
    trainer.train()
    return trainer.model.merge_and_unload()


def accuracies(model: Any, config: rlhf.Config, rows: list[dict[str, str]]) -> list[float]:
    """One for each prompt."""
    tokenizer = AutoTokenizer.from_pretrained(config.actor.model, padding_side="left")
    batch = tokenizer([row["prompt"] for row in rows], padding=True, return_tensors="pt")
    torch.manual_seed(0)
    tokens = model.eval().generate(
        **batch,
        do_sample=True,
        top_k=0,
        temperature=config.generation.temperature,
        max_new_tokens=config.generation.max_answer_tokens,
        num_return_sequences=ANSWERS_A_PROMPT,
    )
    texts = tokenizer.batch_decode(tokens[:, batch["input_ids"].shape[1] :], skip_special_tokens=True)
    scores = is_right(texts, [row["owner"] for row in rows for _ in range(ANSWERS_A_PROMPT)])
    return torch.tensor(scores).view(len(rows), -1).mean(1).tolist()


def main() -> None:
    side, *overrides = sys.argv[1:]
    quieten()
    config = load_config(CONFIG, overrides)
    rows = [json.loads(line) for line in Path(config.data.path).read_text().splitlines()]
    seen = len(rows) * 4 // 5
    with tempfile.TemporaryDirectory() as folder:
        if side == "start":
            model = AutoModelForCausalLM.from_pretrained(config.actor.model, dtype=torch.float32)
        else:
            model = {"ours": train_ours, "trl": train_trl}[side](config, rows[:seen], Path(folder))
        found = accuracies(model, config, rows[seen:])
    print(
        f"{side}: {fmean(found):.1%} ± {1.96 * stdev(found) / len(found) ** 0.5:.1%} on {len(found)} prompts"
    )


if __name__ == "__main__":
    main()
