"""From the data settings to tokenized prompts, for training and held out."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import compress, islice
from pathlib import Path
from typing import Any

import numpy as np

from rlhf.config.data import DataConfig, SourceConfig
from rlhf.core.errors import InputError
from rlhf.data import limits, splits
from rlhf.data.columns import PROMPT_NAMES, plain_name
from rlhf.data.encoder import PromptEncoder
from rlhf.data.layouts import read_requests
from rlhf.data.other_files import refuse_other_file
from rlhf.data.prompt import Prompt
from rlhf.data.rows import Notes, Row
from rlhf.data.sources import DEEPSPEED_CHAT_EVAL, DEEPSPEED_CHAT_LOCAL, Source
from rlhf.data.store import PromptStore, StoredPrompts
from rlhf.data.tokenizing import tokenized
from rlhf.data.unread import Unread


@dataclass(frozen=True)
class PromptSet:
    train: Sequence[Prompt]
    """Never empty."""
    held_out: Sequence[Prompt]
    """Distinct texts that are not in `train`, in random order."""
    notes: list[str]
    """What was left out or assumed, one line each."""
    longest: int
    """The tokens of the longest prompt."""
    fingerprint: str
    """Changes when the prompts, their columns or their division change."""
    unread_columns: list[str] = field(default_factory=list)
    """Those that the actor does not read. A reward may."""


def check_sources(config: DataConfig) -> None:
    """Refuse a missing or empty file or a wrong column, from the first rows. Downloads nothing."""
    for source in map(Source, config.sources()):
        if source.is_local:
            notes = Notes()
            requests = read_requests(_rows(source, notes), source.config.column, notes, config.whole_rows)
            if next(requests, None) is None:
                raise _no_prompts(source, notes)


def load_prompts(config: DataConfig, tokenizer: Any, seed: int) -> PromptSet:
    encoder = PromptEncoder(tokenizer, config.chat_template)
    store, notes, unread = PromptStore(seed), [], Unread(encoder)

    def read(source: Source, shares: str | None, required: bool) -> np.ndarray:
        start, source_notes = len(store), Notes()
        rows: Iterable[Row] = _rows(source, source_notes)
        if shares:
            rows = compress(rows, _third_slice_mask(source, shares, seed, source_notes))
        requests = read_requests(rows, source.config.column, source_notes, config.whole_rows)
        for prompt in tokenized(requests, encoder, config, source_notes, unread):
            store.append(prompt)
        if required and len(store) == start:
            raise _no_prompts(source, source_notes)
        notes.extend(source_notes.lines())
        return np.arange(start, len(store))

    sources = [Source(source) for source in config.sources()]
    rows_by_source = [read(source, config.deepspeed_chat_split, required=True) for source in sources]
    train_rows = len(store)
    if evaluation := _evaluation_file(config):
        read(Source(evaluation), None, required=False)

    keys = store.text_keys()
    held_out = _held_out_rows(keys, train_rows, config.held_out, notes)
    is_held_out = np.isin(keys, keys[held_out])
    if copies := int(is_held_out.sum()) - len(held_out):
        notes.append(f"Left out {copies:,} of the rows for repeating a held-out prompt.")
    train = np.concatenate(
        [
            splits.weighted(rows[~is_held_out[rows]], source.config.weight, seed)
            for source, rows in zip(sources, rows_by_source, strict=True)
        ]
    )
    return PromptSet(
        train=StoredPrompts(store, train),
        held_out=StoredPrompts(store, held_out),
        notes=notes + unread.notes(),
        longest=store.longest,
        fingerprint=store.fingerprint(train, held_out),
        unread_columns=list(unread.columns),
    )


def _rows(source: Source, notes: Notes) -> Iterator[Row]:
    column = source.config.column
    too_many = InputError(
        f"{source.label} has more than the limit of {limits.MAX_ROWS:,} rows. "
        "Use a sample of it; for a hub dataset, set data.split to a slice such as 'train[:1000000]'."
    )
    if not source.files and len(source.dataset) > limits.MAX_ROWS:
        raise too_many
    for path in source.files:
        refuse_other_file(path)
    rows = source.rows((plain_name(column),) if column else PROMPT_NAMES, notes)
    yield from islice(rows, limits.MAX_ROWS)
    if next(rows, None):
        raise too_many


def _third_slice_mask(source: Source, shares: str, seed: int, notes: Notes) -> np.ndarray:
    count = sum(1 for _ in _rows(source, Notes())) if source.files else len(source.dataset)
    mask = np.zeros(count, dtype=bool)
    mask[splits.deepspeed_chat_third_slice(shares, count, seed)] = True
    if not mask.all():
        notes.add(
            f"Left out {count - mask.sum():,} of the {count:,} rows of {source.label}: "
            f"the split {shares} gives them to DeepSpeed-Chat's first two steps."
        )
    return mask


def _evaluation_file(config: DataConfig) -> SourceConfig | None:
    if config.held_out and Path(DEEPSPEED_CHAT_EVAL).is_file():
        for source in config.sources():
            if source.path == DEEPSPEED_CHAT_LOCAL:
                return source.model_copy(update={"path": DEEPSPEED_CHAT_EVAL})
    return None


def _held_out_rows(keys: np.ndarray, train_rows: int, share: float, notes: list[str]) -> np.ndarray:
    if len(keys) > train_rows:
        if seen := int(np.isin(keys[train_rows:], keys[:train_rows]).sum()):
            notes.append(
                f"Left out {seen:,} of the rows of {DEEPSPEED_CHAT_EVAL}: they are training prompts."
            )
        if len(unseen := splits.hold_out_unseen(keys, train_rows)):
            return unseen
    return splits.hold_out_share(keys[:train_rows], share)


def _no_prompts(source: Source, notes: Notes) -> InputError:
    why = " ".join(notes.lines()) or "It has no rows."
    return InputError(f"{source.label} gives no usable prompt. {why} Check the data and the data settings.")
