"""The reference: a frozen copy of the actor, or with LoRA the actor itself with its adapters off."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from rlhf.config import Config
from rlhf.core.errors import InputError
from rlhf.engine.base import Engine, Placed
from rlhf.models.actor import load_for_actor
from rlhf.models.loading import LoadOptions
from rlhf.models.lora import adapters_off


class WithoutAdapters:
    def __init__(self, actor: Placed) -> None:
        self._actor = actor
        self.module = actor.module
        self.device = actor.device
        self.micro_batch_tokens = actor.micro_batch_tokens

    @property
    def can_replay(self) -> bool:
        return self._actor.can_replay

    def __call__(self, batch: Any) -> Tensor:
        return self._actor(batch)

    @contextmanager
    def inference(self, many_passes: bool = False) -> Iterator[None]:
        with self._actor.inference(many_passes), adapters_off(self.module):
            yield

    def in_step(self, count: int) -> int:
        return self._actor.in_step(count)


def load_reference(config: Config, engine: Engine, actor: Placed) -> Placed:
    location = config.reference.model or config.actor.model
    if config.actor.lora_rank and location == config.actor.model:
        return WithoutAdapters(actor)
    # Held as the actor is, so that the two round alike and the first KL stays near 0.
    sharded = config.actor.zero_stage and engine.ranks.size > 1
    options = LoadOptions(engine.dtype if sharded else torch.float32, config.train.fast_path)
    if config.actor.quantize:
        options = LoadOptions(engine.dtype, config.train.fast_path, quantize=True)
    elif sharded and config.actor.zero_stage == 3:
        options = replace(options, mapped_for=engine.dtype)
    model = engine.ranks.together(lambda: load_for_actor(location, options, config))
    if model.vocabulary_size != actor.module.vocabulary_size:
        raise InputError(
            f"reference.model has {model.vocabulary_size} tokens, the actor {actor.module.vocabulary_size}. "
            "The KL needs one vocabulary: use a reference from the actor's family."
        )
    return engine.frozen(model, shard=config.actor.zero_stage == 3, offload=config.reference.offload)
