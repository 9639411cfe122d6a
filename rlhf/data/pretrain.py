"""Blocks of plain text for the language-model loss, tokenized only as they are asked for."""

import math
import re
from typing import Any

from rlhf.config.data import PretrainConfig
from rlhf.core.errors import InputError
from rlhf.data.corpus import Corpus
from rlhf.data.encoder import bare_tokens, opening_tokens
from rlhf.data.order import index_at

_SAMPLES = 16
_SAMPLE_BYTES = 2048
_MIN_SPARE_BYTES = 64


def _for_pretraining(message: str) -> str:
    """The readers name the settings of the prompts."""
    return re.sub(r" data\.(?=split|encoding)", " pretrain.", message)


class TextBlocks:
    """An endless stream over the corpus: a block starts about every `block_tokens` tokens of it."""

    def __init__(self, config: PretrainConfig, tokenizer: Any, block_tokens: int, seed: int) -> None:
        if config.path is None:
            raise InputError("There is no pre-training text. Set pretrain.path to a file or a hub id.")
        if block_tokens < 2:
            raise InputError("A block of pre-training text needs 2 tokens or more. Raise the length limits.")
        try:
            self._corpus = Corpus(config.source())
        except InputError as error:
            raise InputError(_for_pretraining(str(error))) from None
        self.notes = [_for_pretraining(line) for line in self._corpus.notes.lines()]
        self._path, self._seed = config.path, seed
        self._tokenizer, self._block_tokens = tokenizer, block_tokens
        self._opening = opening_tokens(tokenizer)[: block_tokens - 1]
        self._stride = max(1, round(self._bytes_a_token() * (block_tokens - len(self._opening))))
        self._count = max(1, math.ceil(self._corpus.size / self._stride))
        self._block(0)  # an empty corpus fails now, not at the first step

    def take(self, start: int, count: int) -> list[list[int]]:
        return [
            self._block(index_at(place, self._count, self._seed)) for place in range(start, start + count)
        ]

    def _block(self, index: int) -> list[int]:
        """A stretch with nothing to predict, such as the corpus's last word, gives way to the next."""
        for step in range(self._count):
            offset = (index + step) % self._count * self._stride
            text = self._corpus.read(offset, 2 * self._stride + _MIN_SPARE_BYTES)
            tokens = self._opening + bare_tokens(self._tokenizer, [text])[0]
            if text.strip() and len(tokens) >= 2:
                return tokens[: self._block_tokens]
        raise InputError(
            f"{self._path} holds no text to learn from. Check pretrain.path and pretrain.column."
        )

    def _bytes_a_token(self) -> float:
        offsets = {self._corpus.size * sample // _SAMPLES for sample in range(_SAMPLES)}
        texts = [self._corpus.read(offset, _SAMPLE_BYTES) for offset in offsets]
        tokens = sum(map(len, bare_tokens(self._tokenizer, texts)))
        return sum(len(text.encode()) for text in texts) / max(1, tokens)
