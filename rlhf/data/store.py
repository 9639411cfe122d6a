"""Prompts packed into flat buffers: as Python objects, a million of them would take gigabytes."""

import hashlib
import pickle
from array import array
from collections.abc import Sequence
from typing import overload

import numpy as np

from rlhf.data.prompt import Prompt, plain_text


class PromptStore:
    def __init__(self, seed: int) -> None:
        self.longest = 0
        self._salt = str(seed).encode()
        self._records = bytearray()
        self._ends = array("Q", [0])
        self._text_keys = array("Q")
        self._column_names: dict[str, None] = {}
        self._digest = hashlib.sha256()

    def __len__(self) -> int:
        return len(self._text_keys)

    def append(self, prompt: Prompt) -> None:
        text, messages, options = prompt.text, prompt.messages, prompt.options
        self._records += pickle.dumps((text, prompt.tokens, messages, prompt.columns, options))
        self._ends.append(len(self._records))
        # A row with no prompt, such as plain text to fine-tune on, is known by what it holds.
        known_by = plain_text(messages or text) or ascii(prompt.columns)
        key = hashlib.blake2b(known_by.encode(), digest_size=8, key=self._salt)
        self._text_keys.append(int.from_bytes(key.digest()))
        self._column_names.update(dict.fromkeys(prompt.columns))
        # Not the tokens: some chat templates write today's date, and a run must resume tomorrow.
        self._digest.update(ascii((text, messages, sorted(prompt.columns.items()))).encode())
        if options:
            self._digest.update(ascii(sorted(options.items())).encode())
        self.longest = max(self.longest, len(prompt.tokens))

    def get(self, index: int) -> Prompt:
        record = self._records[self._ends[index] : self._ends[index + 1]]
        text, tokens, messages, columns, options = pickle.loads(record)
        # Every prompt has every column, so that a batch gives a reward function lists of one length.
        return Prompt(text, tokens, messages, self._column_names | columns, options)

    def text_keys(self) -> np.ndarray:
        """A number for each prompt: equal for equal text, and otherwise random under the seed."""
        return np.array(self._text_keys, dtype=np.uint64)

    def fingerprint(self, *selections: np.ndarray) -> str:
        digest = self._digest.copy()
        for selection in selections:
            digest.update(selection.astype("<i8").tobytes() + b"|")
        return digest.hexdigest()


class StoredPrompts(Sequence[Prompt]):
    """Some of a store's prompts, unpacked as they are asked for."""

    def __init__(self, store: PromptStore, indices: np.ndarray) -> None:
        self._store = store
        self._indices = indices

    def __len__(self) -> int:
        return len(self._indices)

    @overload
    def __getitem__(self, index: int) -> Prompt: ...
    @overload
    def __getitem__(self, index: slice) -> list[Prompt]: ...
    def __getitem__(self, index: int | slice) -> Prompt | list[Prompt]:
        if isinstance(index, slice):
            return [self._store.get(int(stored)) for stored in self._indices[index]]
        return self._store.get(int(self._indices[index]))
