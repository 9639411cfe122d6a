"""Makes answers of the tokens that a server drew, with the figures that our own decoder would have given."""

from collections.abc import Sequence
from dataclasses import replace

import torch
from torch.nn.utils.rnn import pad_sequence

from rlhf.engine.base import Placed, Version
from rlhf.rollout.answer import Answer, Served, replay_each
from rlhf.rollout.backend import Order
from rlhf.rollout.content import Vocabulary
from rlhf.rollout.distribution import Distribution, early_end
from rlhf.rollout.tape import Tape
from rlhf.serving.completions import Drawn


def as_answers(order: Order, drawn: Sequence[Drawn], vocabulary: Vocabulary) -> list[Answer]:
    """Their log-probabilities are still the server's, and they have no entropy yet."""
    tape = Tape(order.seeds, len(drawn), order.distribution, vocabulary, order.run_on)
    tokens, logprobs = (
        pad_sequence([torch.tensor(row) for row in rows]).to(vocabulary.device)
        for rows in zip(*drawn, strict=True)
    )
    for position in range(len(tokens)):
        tape.follow(tokens[position], logprobs[position])
    return tape.answers(order.prompts)


def read_again(
    model: Placed, answers: Sequence[Answer], distribution: Distribution, version: Version
) -> list[Answer]:
    """With the model's own log-probabilities, and the server's beside them. Collective."""
    completed = []
    for answer, seen in zip(answers, replay_each(model, answers, distribution, True), strict=True):
        assert seen.entropy is not None
        totals = torch.stack([seen.entropy.sum(), early_end(seen.end_logits.sigmoid())])
        entropy, ending = totals.nan_to_num(-1.0).tolist()
        completed.append(
            replace(
                answer,
                stats=replace(answer.stats, entropy=max(0.0, entropy), early_end=max(0.0, ending)),
                finite=bool(totals.isfinite().all()),
                logprobs=seen.logprobs,
                served=Served(answer.logprobs, version),
            )
        )
    return completed
