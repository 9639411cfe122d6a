"""From the data settings to tokenized prompts, for training and held out."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import islice
from typing import Any

import numpy as np

from rlhf.config.data import DataConfig
from rlhf.config.pipeline import Stage
from rlhf.core.errors import InputError
from rlhf.data import limits, splits
from rlhf.data.answers import answered_requests, share_of
from rlhf.data.columns import PROMPT_NAMES, plain_name
from rlhf.data.conventions import in_usual_layout
from rlhf.data.encoder import PromptEncoder
from rlhf.data.layouts import Request, read_requests
from rlhf.data.marks import without_marked
from rlhf.data.other_files import refuse_other_file
from rlhf.data.portions import Portion, evaluation_portions, training_portions
from rlhf.data.prompt import Prompt
from rlhf.data.rows import Notes, Row
from rlhf.data.sources import Source
from rlhf.data.store import PromptStore, StoredPrompts
from rlhf.data.tokenizing import tokenized
from rlhf.data.unread import Unread

Converter = Callable[[Iterator[Request], PromptEncoder, DataConfig, Notes, Unread], Iterator[Prompt]]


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


def check_sources(config: DataConfig, stage: Stage = "rl") -> None:
    """Refuse a missing or empty file or a wrong column, from the first rows. Downloads nothing."""
    for portion in training_portions(config):
        if (source := portion.source).is_local and not portion.named:
            notes = Notes()
            if (
                next(_requests(_rows(source, config, stage, notes), source, config, stage, notes), None)
                is None
            ):
                raise _no_prompts(source, notes)


def load_prompts(
    config: DataConfig, tokenizer: Any, seed: int, stage: Stage = "rl", convert: Converter = tokenized
) -> PromptSet:
    encoder = PromptEncoder(tokenizer, config.chat_template)
    store, notes, unread = PromptStore(seed), [], Unread(encoder)

    def read(portion: Portion) -> np.ndarray:
        start, source, source_notes = len(store), portion.source, Notes()
        rows: Iterable[Row] = _rows(source, config, stage, source_notes)
        if portion.shares:
            count = (
                sum(1 for _ in _rows(source, config, stage, Notes())) if source.files else len(source.dataset)
            )
            rows = portion.of(rows, count, stage, seed, source_notes)
        requests = _requests(rows, source, config, stage, source_notes, portion.evaluates)
        if config.shares and not portion.evaluates:
            requests = share_of(requests, config.shares, stage, seed, source_notes)
        for prompt in convert(requests, encoder, config, source_notes, unread):
            store.append(prompt)
        if len(store) == start and (config.held_out_path or not portion.evaluates):
            raise _no_prompts(source, source_notes)
        notes.extend(source_notes.lines())
        return np.arange(start, len(store))

    portions = training_portions(config)
    rows_by_source = [read(portion) for portion in portions]
    train_rows = len(store)
    evaluations = evaluation_portions(portions, config)
    for portion in evaluations:
        read(portion)

    keys = store.text_keys()
    label = " and ".join(portion.source.label for portion in evaluations)
    held_out = _held_out_rows(keys, train_rows, config, label, notes)
    is_held_out = np.isin(keys, keys[held_out])
    if stage != "rl":  # the other rows of a prompt have other answers
        others = np.setdiff1d(np.flatnonzero(is_held_out), held_out)
        held_out = np.concatenate([held_out, others])[: splits.MAX_HELD_OUT]
    if copies := int(is_held_out.sum()) - len(held_out):
        notes.append(f"Left out {copies:,} of the rows for repeating a held-out prompt.")
    train = np.concatenate(
        [
            splits.weighted(rows[~is_held_out[rows]], portion.source.config.weight, seed)
            for portion, rows in zip(portions, rows_by_source, strict=True)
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


def _requests(
    rows: Iterable[Row],
    source: Source,
    config: DataConfig,
    stage: Stage,
    notes: Notes,
    evaluates: bool = False,
) -> Iterator[Request]:
    column = source.config.column
    rows = in_usual_layout(rows, column, config, stage, evaluates)
    if stage == "rl" and not config.shares:
        return read_requests(rows, column, notes, config.whole_rows)
    requests = answered_requests(rows, column, config, stage, notes, evaluates)
    return without_marked(requests, stage, notes) if stage != "rl" and config.conventions else requests


def _rows(source: Source, config: DataConfig, stage: Stage, notes: Notes) -> Iterator[Row]:
    column = source.config.column
    too_many = InputError(
        f"{source.label} has more than the limit of {limits.MAX_ROWS:,} rows. "
        "Use a sample of it; for a hub dataset, set data.split to a slice such as 'train[:1000000]'."
    )
    if not source.files and len(source.dataset) > limits.MAX_ROWS:
        raise too_many
    for path in source.files:
        refuse_other_file(path)
    # A plain file's lines get the first.
    usual: tuple[str, ...] = ("text", *PROMPT_NAMES) if stage == "sft" else PROMPT_NAMES
    usual += (plain_name(config.chosen_column),) if config.chosen_column else ()
    rows = source.rows((plain_name(column),) if column else usual, notes)
    yield from islice(rows, limits.MAX_ROWS)
    if next(rows, None):
        raise too_many


def _held_out_rows(
    keys: np.ndarray, train_rows: int, config: DataConfig, label: str, notes: list[str]
) -> np.ndarray:
    if len(keys) > train_rows:
        if seen := int(np.isin(keys[train_rows:], keys[:train_rows]).sum()):
            notes.append(f"Left out {seen:,} of the evaluation rows of {label}: they are training prompts.")
        unseen = splits.hold_out_unseen(keys, train_rows)
        if config.held_out_path and not len(unseen):
            raise InputError(
                f"Every prompt of {label} is a training prompt. Give others in data.held_out_path."
            )
        if len(unseen) == splits.MAX_HELD_OUT < len(keys) - train_rows - seen:
            notes.append(f"Holding out {len(unseen):,} of the prompts of {label}, which is the limit.")
        if len(unseen):
            return unseen
    return splits.hold_out_share(keys[:train_rows], config.held_out)


def _no_prompts(source: Source, notes: Notes) -> InputError:
    why = " ".join(notes.lines()) or "It has no rows."
    return InputError(f"{source.label} gives no usable prompt. {why} Check the data and the data settings.")
