"""The rows of each source that one of DeepSpeed-Chat's steps trains on, and those that it evaluates on."""

from collections.abc import Iterable
from dataclasses import dataclass
from itertools import compress
from pathlib import Path

import numpy as np

from rlhf.config.data import DataConfig, SourceConfig
from rlhf.config.pipeline import STAGES, Stage
from rlhf.core.errors import InputError
from rlhf.data.deepspeed_chat import Named, formatted, named_dataset
from rlhf.data.rows import Notes, Row
from rlhf.data.sources import DEEPSPEED_CHAT_EVAL, DEEPSPEED_CHAT_LOCAL, Source
from rlhf.data.splits import deepspeed_chat_slice

_TRAINING_AND_EVALUATION = "9,1"


@dataclass(frozen=True)
class Portion:
    source: Source
    shares: str | None = None
    """With None, it is the whole source."""
    named: Named | None = None
    evaluates: bool = False

    def of(self, rows: Iterable[Row], count: int, stage: Stage, seed: int, notes: Notes) -> Iterable[Row]:
        """Given all `count` rows of the source."""
        assert self.shares
        numbers = np.arange(count)
        if self.named and not self.named.evaluation:
            numbers = deepspeed_chat_slice(_TRAINING_AND_EVALUATION, int(self.evaluates), count, seed)
        numbers = numbers[deepspeed_chat_slice(self.shares, STAGES.index(stage), len(numbers), seed)]
        if len(numbers) < count and not self.evaluates:
            notes.add(
                f"Left out {count - len(numbers):,} of the {count:,} rows of {self.source.label}: "
                f"DeepSpeed-Chat's split {self.shares} does not give them to step {STAGES.index(stage) + 1}."
            )
        rows = compress(rows, np.isin(np.arange(count), numbers))
        return formatted(rows, self.named) if self.named else rows


def training_portions(config: DataConfig) -> list[Portion]:
    return [_portion(source, config) for source in config.sources()]


def evaluation_portions(training: list[Portion], config: DataConfig) -> list[Portion]:
    if config.held_out_path:
        own = SourceConfig(path=config.held_out_path, column=training[0].source.config.column)
        return [Portion(Source(own), evaluates=True)]
    found = []
    for portion in training if config.held_out else ():
        if source := _evaluation_source(portion):
            found.append(Portion(source, portion.shares if portion.named else None, portion.named, True))
    return found


def _portion(source: SourceConfig, config: DataConfig) -> Portion:
    shares = config.deepspeed_chat_split
    knows_names = shares and config.deepspeed_chat_formats and not source.column
    named = named_dataset(source.path) if knows_names else None
    if named and named.hub_id and not Path(source.path).exists():
        source = source.model_copy(update={"path": named.hub_id})
    return Portion(Source(source), source.deepspeed_chat_split or shares, named)


def _evaluation_source(portion: Portion) -> Source | None:
    source, named = portion.source, portion.named
    if source.config.path == DEEPSPEED_CHAT_LOCAL:
        settings = source.config.model_copy(update={"path": DEEPSPEED_CHAT_EVAL})
        return Source(settings) if Path(DEEPSPEED_CHAT_EVAL).is_file() else None
    if named is None or named.evaluation is None:
        return source if named else None
    try:
        other = Source(source.config.model_copy(update={"split": named.evaluation}))
        return other if (other.files != source.files if other.files else len(other.dataset)) else None
    except InputError:  # a copy may hold the training split alone
        return None
