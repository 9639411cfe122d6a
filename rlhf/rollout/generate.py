"""Draws answers from a model, token by token, on one rank."""

import math
from collections.abc import Sequence
from contextlib import nullcontext

import numpy as np
import torch

from rlhf.data.prompt import Prompt
from rlhf.engine.base import Placed
from rlhf.engine.graphs import Replayed
from rlhf.models.decoders import Decoder, StaticDecoder, can_refill, decoder_for
from rlhf.rollout.answer import Answer
from rlhf.rollout.content import Vocabulary
from rlhf.rollout.distribution import Distribution
from rlhf.rollout.kept import spool_for
from rlhf.rollout.tape import Seed, Tape

_TOKENS_BETWEEN_CHECKS = {True: 1, False: 8}
"""For answers that have ended: on a CPU, and on a GPU, where the host then has to wait."""
_FREE_SHARE_WORTH_REFILLING = 0.25
"""A refill is a pass of its own through the model, however few its prompts."""


def generate(
    model: Placed,
    prompts: Sequence[Prompt],
    seeds: Sequence[Seed],
    distribution: Distribution,
    vocabulary: Vocabulary,
    at_once: float = math.inf,
    run_on: int = 0,
) -> list[Answer]:
    """One answer for each prompt, decided by the model and its seed alone. Needs `model.inference()`.

    A greedy answer may go `run_on` tokens past the length limit.
    """
    # Ranks whose passes are collective decode as many batches, so one that runs out repeats an answer.
    batches = model.in_step(max(1, math.ceil(len(prompts) / at_once)))
    rows, answers = math.ceil(len(prompts) / batches), []
    limit = distribution.settings.max_answer_tokens + run_on
    spool = spool_for(len(prompts), limit, vocabulary.size, model.device) if distribution.truncates else None
    for part in np.array_split(range(len(prompts)), 1 if can_refill(model) else batches):
        indices = part.tolist() or [0]
        own, size = [prompts[index] for index in indices], min(rows, len(indices))
        tape = Tape([seeds[index] for index in indices], size, distribution, vocabulary, run_on, spool)
        _decode(model, decoder_for(model, [prompt.tokens for prompt in own], limit, size), tape, limit)
        answers += tape.answers(own)[: len(part)]
    return answers


def _decode(model: Placed, decoder: Decoder, tape: Tape, limit: int) -> None:
    def next_token() -> None:
        tape.draw(decoder.step(tape.tokens, tape.running))

    step = Replayed(next_token, model.device) if decoder.is_static else next_token
    tape.draw(decoder.start())
    drawn = 1  # of the newest answers
    with torch.inference_mode() if decoder.is_lean else nullcontext():
        while drawn < limit or tape.waiting:
            tape.make_room()
            if drawn % _TOKENS_BETWEEN_CHECKS[tape.running.is_cpu] == 0 or drawn == limit:
                running = tape.running.tolist()
                free = [row for row, runs in enumerate(running) if not runs]
                if tape.waiting and len(free) >= _FREE_SHARE_WORTH_REFILLING * len(running):
                    _step_with_new_prompts(decoder, tape, free[: tape.waiting])
                    drawn = 1
                    continue
                if not model.in_step(sum(running)):
                    break
                if free and not decoder.is_static:
                    # A rank that is done keeps one row going for as long as the others need its shards.
                    rows = tape.tokens.new_tensor([row for row, runs in enumerate(running) if runs] or [0])
                    tape.keep(rows)
                    decoder.keep(rows)
            step()
            drawn += 1


def _step_with_new_prompts(decoder: Decoder, tape: Tape, free: list[int]) -> None:
    assert isinstance(decoder, StaticDecoder)
    logits, rows = decoder.step(tape.tokens, tape.running), tape.tokens.new_tensor(free)
    tape.refill(rows)
    tape.draw(logits.index_copy_(0, rows, decoder.refill(free)))
