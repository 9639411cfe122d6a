"""The model has to give the last of three words and no more. Its export is measured as in the race."""

import json
from pathlib import Path
from random import Random
from statistics import fmean
from typing import Any

import rlhf
from benchmarks.measuring import read_rows
from benchmarks.race import measuring
from benchmarks.race.tasks import SMOL, Row, Split, Task

_WORDS = (
    "apple lamp river chair tiger cloud bread stone horse clock garden paper window knife boat milk forest "
    "hat train candle mouse bridge shoe bottle snow door fish road cake bird ring table coat moon bell "
    "wheel lemon drum brush tent"
)
_PROMPT = 'Words: {}, {}, {}. The last word is "'


def _split() -> Split:
    random = Random(0)
    lists = list(dict.fromkeys(tuple(random.sample(_WORDS.split(), 3)) for _ in range(400)))
    rows = [{"prompt": _PROMPT.format(*words), "right": words[-1]} for words in lists]
    return rows[128:], rows[:128]


def _exact(rows: list[Row], answers: list[str]) -> list[float]:
    return [float(answer.strip() == row["right"]) for row, answer in zip(rows, answers, strict=True)]


TASK = Task("last", _split, _exact, 16, 16, 5e-4, 3, SMOL, lora_rank=16, group_size=4, stops=('"',))


def settings(folder: Path) -> dict[str, Any]:
    return {
        "output_dir": str(folder),
        "algorithm": "grpo",
        "group": {"size": TASK.group_size},
        "actor": {"model": SMOL, "lora_rank": TASK.lora_rank, "learning_rate": TASK.learning_rate},
        "reward": {"function": TASK.reward},
        "data": {"path": TASK.training_rows(), "chat_template": False},
        "goal": {"answer_words": [1, 1]},
        "generation": {"max_answer_tokens": TASK.max_answer_tokens, "stop_strings": list(TASK.stops)},
        "train": {"steps": TASK.steps, "batch_size": TASK.batch_size, "dtype": "fp32"},
        "guards": {"probe_answers": 8},
        "eval": {"answers": 0},
    }


def measure(folder: Path, overrides: list[str]) -> None:
    result = rlhf.train(rlhf.Config(**settings(folder)), overrides=overrides, progress=False)
    rows, after = read_rows(folder / "metrics.jsonl"), measuring.measure(TASK, SMOL, folder / "actor")
    print(result.message, json.dumps(after), sep="\n")
    print("reward by step:", *(f"{row['reward']:.2f}" for row in rows))
    for name in ("sampler_gap", "importance_weight", "importance_capped_share", "updates_behind"):
        if name in rows[0]:
            print(f"mean {name}: {fmean(row[name] for row in rows):.2g}")
