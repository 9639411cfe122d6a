"""Finds stop strings on the device, so that sampling never waits for the host.

A *state* is how much of a stop string the answer ends with. Each token leads from one state to the next,
by the bytes that it spells, so a string is found however it is split into tokens.
"""

import re
from collections.abc import Collection, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from transformers.convert_slow_tokenizer import bytes_to_unicode

_CLOSING_TAG = re.compile(r"\s*(</[^<>]+>|\[/[^\[\]]+\])\s*")


class StopStrings:
    def __init__(
        self,
        strings: Sequence[str],
        tokenizer: Any,
        size: int,
        unspelled: Collection[int],
        device: torch.device,
    ) -> None:
        """`unspelled` are the tokens that an answer's text leaves out."""
        self.strings = list(strings)
        stops = [string.encode() for string in strings]
        prefixes = sorted({stop[:length] for stop in stops for length in range(len(stop))})
        spellings = [b"" if i in unspelled else own for i, own in enumerate(_spellings(tokenizer, size))]
        self.found = len(prefixes)
        """The state after a whole stop string. State 0 is none of one."""
        self._table = _by_token(_by_byte(prefixes, stops), spellings)
        self.next_state = torch.from_numpy(self._table).to(device)
        self.depth = torch.tensor([*map(len, prefixes), 2**31], device=device)
        self.token_bytes = torch.tensor(list(map(len, spellings)), device=device)
        kinds = [row.tobytes() for row in (self.next_state == self.found).cpu().numpy()]
        distinct = list(dict.fromkeys(kinds))
        self.kind = torch.tensor([distinct.index(kind) for kind in kinds], device=device)
        self.completing = self.next_state[[kinds.index(kind) for kind in distinct]] == self.found
        """[kinds, vocabulary]. States are of one kind if the same tokens complete a stop string from them."""

    def first_found(self, tokens: Sequence[int]) -> int | None:
        """The place of the token that completes the first stop string."""
        state = 0
        for place, token in enumerate(tokens):
            if (state := self._table[state, token]) == self.found:
                return place
        return None

    def split(self, text: str) -> tuple[str, str]:
        """The text before the first stop string, and that string if it closes a tag and so belongs to it."""
        ends = [(text.index(stop) + len(stop), text.index(stop)) for stop in self.strings if stop in text]
        end, start = min(ends, default=(len(text), len(text)))
        return text[:start], text[start:end] if _CLOSING_TAG.fullmatch(text[start:end]) else ""


class StopWatcher:
    """One column for each answer being sampled. It changes in place, as a graph needs."""

    def __init__(self, stops: StopStrings, answers: int) -> None:
        self._stops = stops
        self._columns = stops.depth.new_zeros(2, answers)  # the state, and the content before it began

    @property
    def kind(self) -> Tensor:
        return self._stops.kind[self._columns[0]]

    @property
    def found(self) -> Tensor:
        return self._columns[0] == self._stops.found

    def without_stop(self, content: Tensor) -> Tensor:
        """The content that is left if what has begun turns out to be a stop string."""
        state, before = self._columns
        return torch.where(state > 0, torch.minimum(before, content), content)

    def push(self, tokens: Tensor, content_before: Tensor) -> None:
        stops, (state, before) = self._stops, self._columns
        following = stops.next_state[state, tokens].long()
        begins_here = (state == 0) | (stops.depth[following] <= stops.token_bytes[tokens])
        self._columns.copy_(torch.stack([following, torch.where(begins_here, content_before, before)]))

    def restart(self, rows: Tensor) -> None:
        self._columns[:, rows] = 0

    def keep(self, rows: Tensor) -> None:
        self._columns = self._columns[:, rows]


def _spellings(tokenizer: Any, size: int) -> list[bytes]:
    """Each token is decoded after another, since some tokenizers drop a text's leading space."""
    known = list(range(min(size, len(tokenizer))))
    first = tokenizer.encode("a", add_special_tokens=False)
    opening, *texts = tokenizer.batch_decode([first, *([*first, token] for token in known)])
    alphabet = {character: byte for byte, character in bytes_to_unicode().items()}

    def spelling(name: str, text: str) -> bytes:
        if "\ufffd" in text:  # part of a character
            if re.fullmatch("<0x..>", name):
                return bytes.fromhex(name[3:5])
            if set(name) <= alphabet.keys():
                return bytes(map(alphabet.__getitem__, name))
        return text.removeprefix(opening).encode()

    return [*map(spelling, tokenizer.convert_ids_to_tokens(known), texts), *[b""] * (size - len(known))]


def _by_byte(prefixes: list[bytes], stops: list[bytes]) -> np.ndarray:
    """[states, 256]"""
    states = {prefix: state for state, prefix in enumerate(prefixes)}
    table = np.zeros((len(prefixes) + 1, 256), dtype=np.int16)
    table[-1] = len(prefixes)
    for prefix, state in states.items():
        for byte in set(b"".join(stops)):
            text = prefix + bytes([byte])
            longest = next(text[start:] for start in range(len(text) + 1) if text[start:] in states)
            table[state, byte] = len(prefixes) if text.endswith(tuple(stops)) else states[longest]
    return table


def _by_token(by_byte: np.ndarray, spellings: list[bytes]) -> np.ndarray:
    """[states, vocabulary]"""
    lengths = np.array(list(map(len, spellings)))
    starts, spelled = lengths.cumsum() - lengths, np.frombuffer(b"".join(spellings), dtype=np.uint8)
    table = np.arange(len(by_byte), dtype=np.int16)[:, None].repeat(len(spellings), 1)
    for offset in range(lengths.max()):
        (longer,) = (lengths > offset).nonzero()
        table[:, longer] = by_byte[table[:, longer], spelled[starts[longer] + offset]]
    table[-1] = table[0]  # a finished answer may stay in its batch
    return table
