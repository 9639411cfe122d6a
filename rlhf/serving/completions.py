"""An order as requests to /v1/completions, and the replies as tokens. No text goes either way."""

import math
from collections.abc import Sequence
from functools import partial
from itertools import cycle, groupby
from typing import Any, NamedTuple

import numpy as np

from rlhf.rewards.threads import side_by_side
from rlhf.rollout.backend import Order
from rlhf.rollout.content import Vocabulary
from rlhf.serving.client import Client

_REQUESTS_AT_ONCE = 256
"""To each server, which by default decodes no more answers than that together."""
_UNSHAPED = {
    "top_k": 0,
    "top_p": 1.0,
    "min_p": 0.0,
    "repetition_penalty": 1.0,
    "frequency_penalty": 0.0,
    "presence_penalty": 0.0,
}
"""A server has defaults of its own for these."""


class Drawn(NamedTuple):
    tokens: list[int]
    logprobs: list[float]


def sample(clients: Sequence[Client], model: str, order: Order, vocabulary: Vocabulary) -> list[Drawn]:
    """A group of answers to one prompt is one request, so that the server reads the prompt once."""

    def request_of(row: int) -> object:
        is_greedy = order.seeds[row] is None or not order.distribution.settings.temperature
        return row if is_greedy else order.prompts[row].tokens

    groups = [list(rows) for _, rows in groupby(range(len(order.prompts)), request_of)]
    common = _UNSHAPED | _endings(vocabulary) | {"model": model, "logprobs": 0, "return_token_ids": True}
    calls = [
        partial(_ask, client, common | _request(order, rows), vocabulary)
        for client, rows in zip(cycle(clients), groups, strict=False)
    ]
    return [drawn for group in side_by_side(calls, _REQUESTS_AT_ONCE * len(clients)) for drawn in group]


def read(client: Client, model: str, tokens: list[int]) -> list[float]:
    """The log-probability of each token but the first. The prefix cache has no part in these."""
    reply = client.post("/v1/completions", model=model, prompt=tokens, max_tokens=1, prompt_logprobs=0)
    with client.reading():
        places = zip(tokens[1:], reply.json()["choices"][0]["prompt_logprobs"][1:], strict=True)
        return [float(place[str(token)]["logprob"]) for token, place in places]


def _endings(vocabulary: Vocabulary) -> dict[str, Any]:
    return {
        "ignore_eos": True,  # its own, so that it ends at ours alone
        "stop_token_ids": vocabulary.end_ids,
        # These only save the server time, since an answer is cut here at its first stop string anyway.
        "stop": vocabulary.plain_stop_strings,
        "skip_special_tokens": False,
        "spaces_between_special_tokens": False,
    }


def _request(order: Order, rows: list[int]) -> dict[str, Any]:
    settings, seed = order.distribution.settings, order.seeds[rows[0]]
    return {
        "prompt": order.prompts[rows[0]].tokens,
        "n": len(rows),
        "temperature": settings.temperature if seed else 0.0,
        # Answer i gets this seed plus i, so the seeds of two requests have to lie far apart.
        "seed": int(np.random.default_rng(seed or 0).integers(2**62)),
        "max_tokens": settings.max_answer_tokens + (0 if seed else order.run_on),
        "min_tokens": order.distribution.floor.tokens,
    }


def _ask(client: Client, request: dict[str, Any], vocabulary: Vocabulary) -> list[Drawn]:
    reply = client.post("/v1/completions", **request)
    with client.reading():
        choices = sorted(reply.json()["choices"], key=lambda choice: choice["index"])
        if len(choices) != request["n"]:
            raise client.fault(f"gave {len(choices)} answers where {request['n']} were asked for.")
        if any(choice["prompt_token_ids"] != request["prompt"] for choice in choices):
            raise client.fault("answered another prompt than the one that it was given.")
        return [_drawn(client, choice, request["max_tokens"], vocabulary) for choice in choices]


def _drawn(client: Client, choice: dict[str, Any], limit: int, vocabulary: Vocabulary) -> Drawn:
    tokens, logprobs = choice["token_ids"], choice["logprobs"]["token_logprobs"]
    if not all(token in range(vocabulary.size) for token in tokens):
        raise client.fault("sampled a token that the actor does not have.")
    if len(logprobs) != len(tokens) or not all(map(math.isfinite, logprobs)):
        raise client.fault("did not give a finite log-probability for each token.")
    length = vocabulary.length_until_end(tokens[:limit]) or limit
    if len(tokens) < length:
        raise client.fault(
            f"ended an answer after {len(tokens)} of {limit} tokens with no end token or stop string "
            f"({choice['finish_reason']})."
        )
    return Drawn(tokens[:length], logprobs[:length])
