"""Measures saved weights on a task's held-out prompts, with plain transformers and neither trainer."""

import os
from collections.abc import Sequence
from pathlib import Path
from statistics import fmean
from typing import Any

import torch
from peft import PeftModel
from torch import Tensor
from transformers import AutoModelForCausalLM, AutoTokenizer

from benchmarks.race.tasks import Task

KL_PROMPTS = 32
SHOWN = 6


class Reader:
    """A model in the middle of a batch of answers. The start that all prompts share is read once."""

    def __init__(self, model: Any, prompts: Sequence[list[int]], copies: int, temperature: float) -> None:
        self._model, self._temperature, self._cache = model, temperature, None
        common = os.path.commonprefix([prompt[:-1] for prompt in prompts])  # noqa: RUF071
        self._mask = torch.ones(1, 0, dtype=torch.long)
        if common:
            self.read(torch.tensor([common]))
        self._repeat(len(prompts))
        rest = [torch.tensor(prompt[len(common) :]) for prompt in prompts]
        ids = torch.nn.utils.rnn.pad_sequence(rest, batch_first=True, padding_value=-1, padding_side="left")
        self.read(ids)
        self._repeat(copies)
        self.logprobs = self.logprobs.repeat_interleave(copies, 0)

    def read(self, ids: Tensor) -> None:
        """An id of -1 is padding."""
        self._mask = torch.cat([self._mask, (ids >= 0).long()], dim=1)
        positions = (self._mask.cumsum(1) - 1).clamp(min=0)[:, -ids.shape[1] :]
        output = self._model(
            ids.clamp(min=0),
            attention_mask=self._mask,
            position_ids=positions,
            past_key_values=self._cache,
            use_cache=True,
            logits_to_keep=1,
        )
        self._cache = output.past_key_values
        self.logprobs = (output.logits[:, -1] / self._temperature).log_softmax(-1)

    def _repeat(self, times: int) -> None:
        self._mask = self._mask.repeat_interleave(times, 0)
        if self._cache is not None:
            self._cache.batch_repeat_interleave(times)


def load(start: str, weights: Path | None = None) -> Any:
    is_adapter = weights is not None and (weights / "adapter_config.json").exists()
    whole = start if weights is None or is_adapter else weights
    model = AutoModelForCausalLM.from_pretrained(whole, dtype=torch.float32)
    return (PeftModel.from_pretrained(model, weights).merge_and_unload() if is_adapter else model).eval()


@torch.no_grad()
def measure(task: Task, start: str, weights: Path | None) -> dict[str, Any]:
    """Every model gets the same random numbers. The KL is per answer, and exact at each sampled position."""
    tokenizer, rows, copies = AutoTokenizer.from_pretrained(start), task.split()[1], task.answers_measured
    prompts = [_encoded(tokenizer, row["prompt"]) for row in rows]
    actor = Reader(load(start, weights), prompts, copies, task.temperature)
    reference = Reader(load(start), prompts[:KL_PROMPTS], 1, task.temperature)
    with_kl = torch.arange(len(reference.logprobs)) * copies
    random, kl = torch.Generator().manual_seed(0), 0.0
    answers: list[list[int]] = [[] for _ in range(len(rows) * copies)]
    running = torch.ones(len(answers), dtype=torch.bool)
    while True:
        own = actor.logprobs[with_kl]
        kl += float(((own.exp() * (own - reference.logprobs)).sum(1) * running[with_kl]).mean())
        drawn = torch.multinomial(actor.logprobs.exp(), 1, generator=random)
        for row in running.nonzero()[:, 0].tolist():
            answers[row].append(token := int(drawn[row]))
            piece = tokenizer.decode(token)
            has_ended = token == tokenizer.eos_token_id or task.cut(piece) != piece
            running[row] = not has_ended and len(answers[row]) < task.max_answer_tokens
        if not running.any():
            break
        actor.read(drawn)
        reference.read(drawn[with_kl])
    texts = [task.cut(text) for text in tokenizer.batch_decode(answers, skip_special_tokens=True)]
    scores = task.score([row for row in rows for _ in range(copies)], texts)
    return {"reward": fmean(scores), "kl": kl, "answers": texts[::copies][:SHOWN]}


def _encoded(tokenizer: Any, prompt: Any) -> list[int]:
    if isinstance(prompt, str):
        return tokenizer(prompt)["input_ids"]
    return tokenizer.apply_chat_template(prompt, add_generation_prompt=True)["input_ids"]
