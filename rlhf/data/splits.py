"""Which rows are trained on, and which are held out."""

import numpy as np

MAX_HELD_OUT = 1000


def deepspeed_chat_third_slice(shares: str, rows: int, seed: int) -> np.ndarray:
    """The row numbers of DeepSpeed-Chat's step 3, with its rounding."""
    parts = [float(share) for share in shares.split(",")]
    sizes = [round(part / sum(parts) * rows) for part in parts]
    excess = sum(sizes) - rows
    shuffled = np.arange(rows)
    np.random.RandomState(seed).shuffle(shuffled)
    return shuffled[sizes[0] + sizes[1] - excess :]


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
