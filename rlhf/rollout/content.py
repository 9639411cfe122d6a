"""Counts content token by token on the device, so that the floor never waits for the host.

Whitespace, punctuation and special tokens never count. A *piece* is a token that could be part of a
spelled-out end marker, such as `end`, `text` or `|>`. A run of pieces counts as ordinary text until it shows
itself to be a marker, whole or mangled: by holding a marker's bracket, or by gluing six letters together.
Every other token is *solid*: it counts, and ends the run.

An answer is *closed* once it has content and then closes a tag or a brace, as `<answer>7</answer>` does.
"""

import re
import unicodedata
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from rlhf.core.words import COMMON_END_MARKERS, INVISIBLE, words
from rlhf.rollout.stop_strings import StopStrings

_REASONING_TAG = re.compile(
    r"think|thought|reason|answer|solution|tool_call|channel|<.message", re.IGNORECASE
)
_BRACKETS = frozenset("<|>")
_GLUED_LETTERS = 6
_CLOSER = re.compile(r"\}|</\w\w")


class _Traits(NamedTuple):
    solid: bool = False
    piece: bool = False
    punctuation: bool = False
    brackets: int = 0
    letters: int = 0
    glued: bool = False
    """To the token before it."""
    opens: bool = False


def _closing_traits(text: str) -> tuple[bool, bool, bool, bool]:
    """Whether it ends with `<`, starts with `/`, ends with `</`, and closes a tag or a brace by itself."""
    return text.endswith("<"), text.startswith("/"), text.endswith("</"), bool(_CLOSER.search(text))


def _letters(text: str) -> str:
    return "".join(filter(str.isalnum, text)).lower()


def _is_part_of_a_word(text: str) -> bool:
    """Some of a character's bytes, or a vowel sign."""
    return any(character == "\ufffd" or unicodedata.category(character)[0] == "M" for character in text)


def _may_overlap(one: str, other: str) -> bool:
    at_an_end = (other.startswith(one[at:]) or other.endswith(one[: at + 1]) for at in range(len(one)))
    return one in other or other in one or any(at_an_end)


class Vocabulary:
    """What each token is worth, and which ones end an answer."""

    def __init__(
        self,
        tokenizer: Any,
        size: int,
        end_ids: Collection[int],
        markers: Sequence[str],
        device: torch.device,
        stop_strings: Sequence[str] = (),
    ) -> None:
        self.tokenizer = tokenizer
        self.size = size
        self.device = device
        self.end_ids = sorted(end_ids)
        known = list(range(min(size, len(tokenizer))))
        # Embedding rows past the tokenizer's end spell nothing.
        self._texts: list[str] = tokenizer.batch_decode([[i] for i in known]) + [""] * (size - len(known))
        ends = [self._texts[i] for i in end_ids if len(self._texts[i]) > 2 and self._texts[i][0] in "<["]
        self.markers = list(dict.fromkeys([*markers, *ends, *COMMON_END_MARKERS]))
        self._spelling = " ".join(map(_letters, self.markers))
        special = {i for i, token in tokenizer.added_tokens_decoder.items() if token.special}
        special |= {*tokenizer.all_special_ids, *end_ids}
        self.tags = {
            i: text
            for i in special.intersection(known).difference(end_ids)
            if _REASONING_TAG.search(text := self._texts[i]) or any(text in stop for stop in stop_strings)
        }
        """The special tokens that stay in an answer's text."""
        self._unspelled = special - self.tags.keys()
        self.stops = (
            StopStrings(stop_strings, tokenizer, size, self._unspelled, device) if stop_strings else None
        )
        spaced = {i for token, i in tokenizer.get_vocab().items() if token.startswith("▁")}
        traits = [
            self._traits("" if i in special else " " * (i in spaced) + text)
            + _closing_traits("" if i in self._unspelled else text)
            for i, text in enumerate(self._texts)
        ]
        self.traits = torch.from_numpy(np.array(traits, dtype=np.int64)).to(device)  # [vocabulary, traits]
        self.solid = self.traits[:, 0].bool()
        self.is_end = torch.zeros(size, dtype=torch.bool, device=device)
        self.is_end[self.end_ids] = True

    def openers(self, marker: str) -> list[int]:
        """The tokens that start to spell `marker`, such as `<` and `.<`."""
        starts = tuple(marker[:length] for length in range(1, len(marker) + 1))
        return [i for i, text in enumerate(self._texts) if text.endswith(starts)]

    def text(self, prompt: list[int], answer: list[int]) -> str:
        """Decoded after the prompt's tail, since some tokenizers drop a text's leading space."""
        tail = [i for i in prompt[-4:] if i not in self._unspelled]
        known = [i for i in answer if self._texts[i] and i not in self._unspelled]
        before, whole = self.tokenizer.batch_decode([tail, tail + known])
        return str(whole[len(before) :] if whole.startswith(before) else self.tokenizer.decode(known))

    def answer(self, prompt: list[int], answer: list[int]) -> tuple[str, str]:
        """Its text up to any stop string, and that string if it closes a tag."""
        text = self.text(prompt, answer)
        return self.stops.split(text) if self.stops else (text, "")

    def length_until_end(self, answer: list[int]) -> int | None:
        """With the first token that ends it, if one does."""
        stop = self.stops.first_found(answer) if self.stops else None
        ends = (at for at, token in enumerate(answer) if at == stop or token in self.end_ids)
        return next((at + 1 for at in ends), None)

    @cached_property
    def plain_stop_strings(self) -> list[str]:
        """Those that are found in the same places if the special tokens are spelled out too."""
        special = [self._texts[i] for i in self._unspelled if i < self.size and self._texts[i]]
        strings = self.stops.strings if self.stops else []
        return [string for string in strings if not any(_may_overlap(string, text) for text in special)]

    def words(self, text: str) -> list[str]:
        return words(text, [*self.markers, *self.tags.values()])

    def _traits(self, text: str) -> _Traits:
        core = text.strip().strip(INVISIBLE)
        letters = _letters(core)
        if not core:
            return _Traits()
        brackets = sum(character in _BRACKETS for character in core)
        if any(marker in core for marker in self.markers):
            return _Traits(piece=True, brackets=2, opens=True)
        if not letters and not brackets:
            return _Traits(solid=True) if _is_part_of_a_word(core) else _Traits(punctuation=True, glued=True)
        if letters not in self._spelling:
            return _Traits(solid=True)
        glued = not text[0].isspace()
        return _Traits(piece=True, brackets=brackets, letters=len(letters), glued=glued, opens="<" in core)


@dataclass
class ContentCounter:
    """One column for each answer being sampled."""

    vocabulary: Vocabulary
    state: Tensor  # [11, answers]: the four figures below, then what `_following` needs to remember

    @classmethod
    def start(cls, vocabulary: Vocabulary, answers: int) -> "ContentCounter":
        return cls(vocabulary, torch.zeros(11, answers, dtype=torch.long, device=vocabulary.device))

    @property
    def settled(self) -> Tensor:
        """Content that no later token can take back."""
        return self.state[0]

    @property
    def content(self) -> Tensor:
        return self.state[1]

    @property
    def marker_tokens(self) -> Tensor:
        return self.state[2]

    @property
    def closed(self) -> Tensor:
        return self.state[3]

    def push(self, tokens: Tensor) -> None:
        traits = self.vocabulary.traits.index_select(0, tokens).T
        if tokens.is_cpu:  # numpy takes a fifth of torch's time for each of these small operations
            self.state.numpy()[:] = np.stack(self._following(self.state.numpy(), traits.numpy()))
        else:
            self.state.copy_(torch.stack(self._following(self.state, traits)))

    @staticmethod
    def _following(state: Any, traits: Any) -> list[Any]:
        settled, _, _, closed, markers, run, brackets, letters, is_marker, after_angle, in_closer = state
        solid, piece, punctuation, new_brackets, new_letters, glued, opens = traits[:7]
        angle, slash, opens_closer, closer = traits[7:]
        # A tag's name has a solid token, which tells it from the marker `</s>`.
        closed = closed | ((settled > 0) & (closer | (in_closer & solid)))
        in_closer = opens_closer | (after_angle & slash) | (in_closer & piece & (new_brackets == 0))
        # The pieces before a marker's opening bracket were words, like the `I` of ` I<|endoftext|>`.
        words_before = run * opens * (brackets + is_marker == 0)
        settled, run = settled + words_before, run - words_before
        # Punctuation ends a run, except as filler between the pieces of a marker.
        closes = solid + punctuation * (1 - is_marker)
        settled = settled + solid + closes * run * (brackets + is_marker == 0)
        markers = markers + closes * run * is_marker
        stays = 1 - closes
        run = stays * (run + piece + punctuation)
        brackets = stays * (brackets + new_brackets)
        letters = stays * (letters * glued + new_letters)
        # One bracket alone is `a < b`.
        spelled = ((brackets > 0) & (brackets + run > 2)) | ((letters >= _GLUED_LETTERS) & (run > 1))
        is_marker = stays * (is_marker | spelled)
        content = settled + run * (brackets + is_marker == 0)
        figures = [settled, content, markers + run * is_marker, closed]
        return [*figures, markers, run, brackets, letters, is_marker, angle, in_closer]

    def restart(self, rows: Tensor) -> None:
        self.state[:, rows] = 0

    def keep(self, rows: Tensor) -> None:
        self.state = self.state[:, rows]
