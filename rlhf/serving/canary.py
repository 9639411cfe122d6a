"""Tells whether a server holds the actor's weights, by how both read a few fixed tokens.

One step moves the actor less than two programs in 16 bits differ, so comparing the two readings cannot show
a lost update. But a server reads the same weights the same way: its own reading has to move when ours does.
"""

from collections.abc import Sequence
from dataclasses import replace
from itertools import cycle, islice
from typing import NamedTuple

import numpy as np

from rlhf.engine.base import Placed
from rlhf.models.batch import Span, micro_batches
from rlhf.models.logits import cross_entropy
from rlhf.serving import completions
from rlhf.serving.client import Client

_TOKENS = 32
_SEEN_MOVE = 1e-4
"""In mean nats a token: enough to change some rounding in any server."""
_STILL = 0.01
"""A server's reading stood still if it moved by less than this share of the actor's."""
_ROUGHER = 2
"""These tokens were not sampled, and unlikely ones are read less exactly."""


class _Readings(NamedTuple):
    actor: np.ndarray
    server: np.ndarray


class Canary:
    def __init__(self, text: Sequence[int], longest: int, start: str) -> None:
        self._tokens, self._start = list(islice(cycle(text), min(_TOKENS, longest - 1))), start
        self._earlier: dict[Client, list[_Readings]] = {}
        """The first, which a restarted server is back at, and the latest that the actor has left behind."""

    def read(self, actor: Placed) -> np.ndarray:
        """Collective."""
        with actor.inference():
            ((_, batch),) = micro_batches(actor, [Span(self._tokens[:-1], 0)])
            losses = actor(replace(batch, read=cross_entropy(self._tokens[1:], actor.device)))
        return -losses.flatten().double().cpu().numpy()

    def confirm(self, client: Client, model: str, actor: np.ndarray, tolerance: float) -> None:
        now = _Readings(actor, np.array(completions.read(client, model, self._tokens)))
        earlier = self._earlier.setdefault(client, [])
        for before in earlier:
            moved = _distance(now.actor, before.actor)
            if moved > _SEEN_MOVE and _distance(now.server, before.server) < _STILL * moved:
                raise client.fault("accepted new weights, and still answers with earlier ones.")
        if not (gap := _distance(now.server, now.actor)) <= _ROUGHER * tolerance:
            raise client.fault(
                f"does not hold the actor's model: their log-probabilities are {gap:.2g} nats a token "
                f"apart. Start it afresh as `vllm serve {self._start}`, or leave generation.url out. If one "
                "of the two is quantised on purpose, raise vllm.tolerance."
            )
        if not earlier or _distance(now.actor, earlier[-1].actor) > _SEEN_MOVE:
            earlier[1:] = [now]


def _distance(one: np.ndarray, other: np.ndarray) -> float:
    return float(np.abs(one - other).mean())
