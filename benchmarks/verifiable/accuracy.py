"""Measures a saved model on a task's unseen prompts, with plain transformers."""

from dataclasses import dataclass
from pathlib import Path
from statistics import fmean, median

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from benchmarks.verifiable.task import Task

SHOWN = 4


@dataclass(frozen=True)
class Measured:
    accuracy: float
    mean_tokens: float
    median_tokens: float
    answers: list[dict[str, str | bool]]


def measure(task: Task, folder: Path) -> Measured:
    _, prompts = task.split()
    tokenizer = AutoTokenizer.from_pretrained(folder, padding_side="left")
    model = AutoModelForCausalLM.from_pretrained(folder)
    batch = tokenizer(prompts, padding=True, return_tensors="pt", return_token_type_ids=False)
    # The same random numbers for every model, so that a difference is the models'.
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        ids = model.generate(
            **batch,
            do_sample=True,
            temperature=1.0,
            top_k=0,
            top_p=1.0,
            max_new_tokens=task.max_answer_tokens,
        )[:, batch["input_ids"].shape[1] :]
    lengths = ((ids == tokenizer.eos_token_id).cumsum(1) == 0).sum(1).tolist()
    answers = tokenizer.batch_decode(ids, skip_special_tokens=True)
    right = [task.is_right(prompt, answer) for prompt, answer in zip(prompts, answers, strict=True)]
    shown = [{"prompt": prompts[n], "answer": answers[n], "right": right[n]} for n in range(SHOWN)]
    return Measured(fmean(right), fmean(lengths), median(lengths), shown)
