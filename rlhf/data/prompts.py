"""From the data settings to tokenized prompts."""

import hashlib
import json
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from rlhf.config.data import DataConfig
from rlhf.data.prompt import Prompt


@dataclass(frozen=True)
class PromptSet:
    train: Sequence[Prompt]
    held_out: Sequence[Prompt]
    notes: list[str]
    longest: int
    fingerprint: str


def check_sources(config: DataConfig) -> None:
    pass


def load_prompts(config: DataConfig, tokenizer: Any, seed: int) -> PromptSet:
    path = str(config.path)
    if Path(path).is_file():
        rows = [json.loads(line) for line in Path(path).read_text().split("\n") if line.strip()]
    else:
        import datasets

        rows = list(datasets.load_dataset(path, config.name, split=config.split or "train"))
    prompts = []
    for row in rows:
        text, messages = row.pop(config.column or "prompt"), None
        if tokenizer.chat_template and config.chat_template:
            messages = [{"role": "user", "content": text}]
            shown = tokenizer.apply_chat_template(messages, add_generation_prompt=True, tokenize=False)
            tokens = tokenizer(shown, add_special_tokens=False)["input_ids"]
        else:
            tokens = tokenizer(text)["input_ids"]
        if len(tokens) <= config.max_prompt_tokens:
            prompts.append(Prompt(text, tokens, messages, row))
    texts = sorted({p.text for p in prompts})
    np.random.RandomState(seed).shuffle(texts)
    held = set(texts[: min(len(texts) - 1, 512, int(np.ceil(config.held_out * len(texts))))])
    return PromptSet(
        [p for p in prompts if p.text not in held],
        [p for p in prompts if p.text in held],
        [],
        max(len(p.tokens) for p in prompts),
        hashlib.sha256(repr(prompts).encode()).hexdigest(),
    )
