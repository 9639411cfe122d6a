"""How many answers are decoded at once: as many as fit in the memory that a training step takes anyway."""

from typing import Any

import torch

from rlhf.config import Config
from rlhf.engine.plain import MICRO_BATCH_TOKENS
from rlhf.models.kv_cache import cached_per_token
from rlhf.models.lean import repacks
from rlhf.models.logits import BLOCK_ELEMENTS, rows_in

_LEAST_ROOM = 2**28
_ROOM_OF_A_WHOLE_BATCH = 2**30
"""A training batch that needs fewer bytes is not split, which would cost time and save little."""
_MOST_ANSWERS = 256
"""Unless a training batch has more."""
RUN_ON_TOKENS = 32
"""The judge decodes past the training limit, as people do, where a loop shows that the limit had cut off."""
PREFILL_WIDTHS = 16
"""One layer's work on a token of a prompt, in hidden states."""


def answers_at_once(config: Config, shape: Any, on_cpu: bool, ranks: int, prompt: int, packed: bool) -> int:
    """On one rank. It does not ask what is free, so all ranks agree, and so does a resumed run."""
    batch = -(-config.train.batch_size // ranks)
    length = prompt + config.generation.max_answer_tokens
    each = (4 if on_cpu else 2) * numbers_per_answer(shape, length, 0 if packed else prompt)
    in_pass, gradients = _training_bytes(config, shape.get_text_config(), on_cpu, ranks, length)
    for_probe = for_batch = in_pass + gradients
    if on_cpu and config.train.fast_path:
        for_batch = in_pass  # the gradients' block is freed for a probe alone
        if packed and repacks(torch.float32, config.generation.max_answer_tokens):
            for_probe = in_pass  # and then a copy of the weights takes its place
    in_batch = min(batch, max(for_batch, _ROOM_OF_A_WHOLE_BATCH) // each)
    return max(1, in_batch, min(_MOST_ANSWERS, max(for_probe, _LEAST_ROOM) // each))


def numbers_per_answer(shape: Any, length: int, prefilled: int) -> int:
    """Its KV cache; and its logits with a copy, or the work on tokens `prefilled` in one pass."""
    text = shape.get_text_config()
    work = max(2 * text.vocab_size, PREFILL_WIDTHS * prefilled * text.hidden_size)
    return int(cached_per_token(shape) * length + work)


def _training_bytes(config: Config, text: Any, on_cpu: bool, ranks: int, length: int) -> tuple[int, int]:
    """Low estimates of the actor's pass, and of its gradients."""
    actor, train = config.actor, config.train
    answers = -(-train.batch_size // (ranks * config.ppo.minibatches))
    answers = max(1, min(answers, (train.micro_batch_tokens or MICRO_BATCH_TOKENS[on_cpu]) // length))
    width, layers = text.hidden_size, text.num_hidden_layers
    inner = getattr(text, "intermediate_size", None)
    inner = inner if isinstance(inner, int) else 2 * width
    in_layer = 8 * width + 3 * inner
    per_token = layers * width + in_layer if actor.gradient_checkpointing else layers * in_layer
    block = rows_in(BLOCK_ELEMENTS, on_cpu, text.vocab_size)
    logits = min(block, answers * config.generation.max_answer_tokens) * text.vocab_size
    trained = 0 if actor.lora_rank else width * (layers * (2 * width + 3 * inner) + text.vocab_size)
    return (
        (4 if on_cpu else 2) * (answers * length * per_token + logits),
        4 * trained // (ranks if actor.zero_stage else 1),
    )
