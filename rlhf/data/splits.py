"""Which rows are trained on, and which are held out."""

import hashlib
from bisect import bisect
from itertools import accumulate

import numpy as np

from rlhf.config.pipeline import STAGES, Stage, shares_of

MAX_HELD_OUT = 1000


def deepspeed_chat_slice(shares: str, index: int, rows: int, seed: int) -> np.ndarray:
    """The row numbers that DeepSpeed-Chat gives to one of the shares, with its rounding."""
    parts = shares_of(shares)
    ends = np.cumsum([round(part / sum(parts) * rows) for part in parts])
    bounds = [0, *np.maximum(0, ends - (ends[-1] - rows))]
    return np.random.RandomState(seed).permutation(rows)[bounds[index] : bounds[index + 1]]


def stage_of(text: str, shares: str, seed: int) -> Stage:
    """The stage that gets every row with this prompt, whichever source or file it is in."""
    ends = list(accumulate(shares_of(shares)))
    digest = hashlib.blake2b(text.encode(errors="replace"), digest_size=6, key=f"stage {seed}".encode())
    return STAGES[bisect(ends, int.from_bytes(digest.digest()) / 2**48 * ends[-1])]


def hold_out_share(text_keys: np.ndarray, share: float) -> np.ndarray:
    """One row for each held-out text. They come in random order, so any first few are a fair sample."""
    _, first_rows = np.unique(text_keys, return_index=True)
    if share == 0:
        return first_rows[:0]
    return first_rows[: min(max(1, round(share * len(first_rows))), len(first_rows) - 1, MAX_HELD_OUT)]


def hold_out_unseen(text_keys: np.ndarray, train_rows: int) -> np.ndarray:
    """One row for each text that first appears after the training rows."""
    _, first_rows = np.unique(text_keys, return_index=True)
    return first_rows[first_rows >= train_rows][:MAX_HELD_OUT]


def weighted(rows: np.ndarray, weight: float, seed: int) -> np.ndarray:
    """Each row `weight` times; a fraction takes that share of them at random."""
    if weight == 1 or not len(rows):
        return rows
    return np.resize(np.random.RandomState(seed).permutation(rows), max(1, round(weight * len(rows))))
