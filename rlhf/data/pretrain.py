"""Blocks of plain text for the language-model loss."""

from pathlib import Path
from typing import Any

from rlhf.config.data import PretrainConfig
from rlhf.data.order import index_at


class TextBlocks:
    def __init__(self, config: PretrainConfig, tokenizer: Any, block_tokens: int, seed: int) -> None:
        tokens = tokenizer(Path(str(config.path)).read_text())["input_ids"]
        self._blocks = [tokens[i : i + block_tokens] for i in range(0, len(tokens) - 1, block_tokens)]
        self._seed = seed

    def take(self, start: int, count: int) -> list[list[int]]:
        return [self._blocks[index_at(p, len(self._blocks), self._seed)] for p in range(start, start + count)]
