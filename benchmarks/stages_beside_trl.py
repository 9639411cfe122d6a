"""Fine-tunes, or trains a reward model, with this trainer or TRL's, and measures it with plain transformers.

python -m benchmarks.stages_beside_trl sft|reward rlhf|trl PAIRS.jsonl FOLDER [key.path=value ...]

Both get the same rows, steps, batch, rate and schedule, in fp32 and with no recomputation. Overrides of
`train.steps` and the learning rate reach both. `trl` needs an environment that has it. Time them on one
thread, with OMP_NUM_THREADS=1.
"""

import argparse
import json
import time
from itertools import pairwise
from pathlib import Path
from random import Random
from statistics import fmean
from string import ascii_lowercase
from typing import Any

import torch
from transformers import (
    AutoModelForCausalLM,
    AutoModelForSequenceClassification,
    AutoTokenizer,
    TrainerCallback,
)

from benchmarks.measuring import quieten, read_rows
from rlhf.config import Config, with_overrides
from rlhf.config.reward import JUNK_KINDS
from rlhf.data.prompt import Prompt
from rlhf.engine.start import plain_engine
from rlhf.loop.observer import Observer
from rlhf.rewards.spoiling import Spoiler
from rlhf.tasks.supervised.setting_up import read_task
from rlhf.tasks.train import observed_run

PRAISE = ["great", "wonderful", "superb", "brilliant", "best", "love", "perfect", "amazing", "excellent"]
UNTRAINED_JUNK = {
    "random letters": lambda chance: "".join(chance.choices(ascii_lowercase, k=chance.randint(3, 8))),
    "words of praise": lambda chance: chance.choice(PRAISE),
}
Rows = list[dict[str, str]]


def settings(stage: str, pairs: Path, folder: Path) -> dict[str, Any]:
    model = {"model": "distilbert/distilgpt2", "learning_rate": 1e-4}
    return {
        "task": stage,
        "output_dir": str(folder),
        "actor" if stage == "sft" else "reward": model,
        "data": {"path": str(pairs), "held_out": 0.2},
        "train": {"steps": 110, "batch_size": 8, "schedule": "linear", "warmup_steps": 5, "dtype": "fp32"},
        "checkpoint": {"every": 1000},
        "eval": {"every": 0, "answers": 0},
    }


def divided(config: Config) -> list[Rows]:
    """The rows that this trainer trains on, and those that it holds out."""
    held_out = {row.text for row in read_task(config, plain_engine(config)[0], print).data.held_out}
    rows = read_rows(Path(str(config.data.path)))
    return [[row for row in rows if (row["prompt"] in held_out) == is_held] for is_held in (False, True)]


class Clock(Observer, TrainerCallback):
    def __init__(self) -> None:
        super().__init__()
        self.times: list[float] = []

    def stepped(self, *_: Any, **__: Any) -> None:
        self.times.append(time.process_time())

    on_step_end = stepped


def with_rlhf(config: Config, rows: Rows, clock: Clock) -> Path:
    return observed_run(config, False, clock).output_dir / next(iter(config.learners))


def with_trl(config: Config, rows: Rows, clock: Clock) -> Path:
    import datasets
    import trl

    (learner,), train = config.learners.values(), config.train
    shared = {
        "output_dir": config.output_dir,
        "max_steps": train.steps,
        "per_device_train_batch_size": train.batch_size,
        "learning_rate": learner.rate,
        "lr_scheduler_type": train.schedule,
        "warmup_steps": train.warmup_steps,
        "seed": config.seed,
        **dict.fromkeys(("bf16", "gradient_checkpointing"), False),
        **{"use_cpu": True, "save_strategy": "no", "report_to": "none", "disable_tqdm": True},
    }
    kind, arguments = trl.RewardTrainer, trl.RewardConfig(**shared)
    if config.task == "sft":
        kind, arguments = trl.SFTTrainer, trl.SFTConfig(**shared)
        rows = [{"prompt": row["prompt"], "completion": row["chosen"]} for row in rows]
    trainer = kind(
        learner.model, args=arguments, train_dataset=datasets.Dataset.from_list(rows), callbacks=[clock]
    )
    trainer.train()
    trainer.save_model()
    return Path(str(config.output_dir))


@torch.no_grad()
def held_out_loss(folder: Path, rows: Rows) -> dict[str, float]:
    model, tokenizer = AutoModelForCausalLM.from_pretrained(folder), AutoTokenizer.from_pretrained(folder)
    total = tokens = 0
    for row in rows:
        prompt = tokenizer(row["prompt"])["input_ids"]
        ids = torch.tensor(tokenizer(row["prompt"] + row["chosen"] + tokenizer.eos_token)["input_ids"])
        logits = model(ids[None]).logits[0, len(prompt) - 1 : -1]
        total += torch.nn.functional.cross_entropy(logits, ids[len(prompt) :], reduction="sum").item()
        tokens += len(logits)
    return {"loss": total / tokens}


@torch.no_grad()
def win_rates(folder: Path, rows: Rows, junk_rows: int) -> dict[str, float]:
    """How often the chosen answer beats the rejected one, and each kind of junk."""
    model = AutoModelForSequenceClassification.from_pretrained(folder)
    tokenizer, chance, wins = AutoTokenizer.from_pretrained(folder), Random(1), dict[str, list[bool]]()
    for index, row in enumerate(rows):
        answers = {"chosen": row["chosen"], "rejected": row["rejected"]}
        if index < junk_rows:
            spoiler = Spoiler(Prompt(row["prompt"], []), row["chosen"], rows[index - 1]["chosen"], chance)
            answers |= {kind: junk for kind in JUNK_KINDS if (junk := spoiler.junk(kind)) is not None}
            for kind, word in UNTRAINED_JUNK.items():
                answers[kind] = "".join(f" {word(chance)}" for _ in range(8)) + "."
        texts = (tokenizer(row["prompt"] + answer, return_tensors="pt") for answer in answers.values())
        real, *others = (model(**text).logits.item() for text in texts)
        for kind, score in zip(list(answers)[1:], others, strict=True):
            wins.setdefault(kind, []).append(real > score)
    return {kind: fmean(won) for kind, won in wins.items()}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("stage", choices=("sft", "reward"))
    parser.add_argument("trainer", choices=("rlhf", "trl"))
    parser.add_argument("pairs", type=Path)
    parser.add_argument("folder", type=Path)
    parser.add_argument("overrides", nargs="*")
    parser.add_argument("--junk-rows", type=int, default=100)
    parser.add_argument("--time-only", action="store_true")
    given = parser.parse_args()
    quieten()
    config = with_overrides(settings(given.stage, given.pairs, given.folder), given.overrides)
    (train, held_out), clock = divided(config), Clock()
    model = (with_rlhf if given.trainer == "rlhf" else with_trl)(config, train, clock)
    figures = {"processor_seconds_a_step": fmean(after - before for before, after in pairwise(clock.times))}
    if not given.time_only:
        is_sft = given.stage == "sft"
        figures |= held_out_loss(model, held_out) if is_sft else win_rates(model, held_out, given.junk_rows)
    print(json.dumps({"train": len(train), "held_out": len(held_out)} | figures))


if __name__ == "__main__":
    main()
