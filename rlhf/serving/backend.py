"""Samples on servers, which are sent the actor's weights whenever those have changed."""

from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from functools import partial
from typing import NamedTuple, TypeVar

import numpy as np
import torch

from rlhf.config.vllm import VLLMConfig
from rlhf.core import signals
from rlhf.core.errors import ServerError
from rlhf.engine.base import Engine, Learner, Placed, Version
from rlhf.rewards import threads
from rlhf.rollout.answer import Answer
from rlhf.rollout.backend import Backend, Order, WhenSampled
from rlhf.rollout.content import Vocabulary
from rlhf.rollout.floor import Floor, TokenFloor
from rlhf.serving import completions
from rlhf.serving.canary import Canary
from rlhf.serving.client import ServerFault
from rlhf.serving.completions import Drawn
from rlhf.serving.needs import Needs
from rlhf.serving.reading import as_answers, read_again
from rlhf.serving.servers import Servers, result_of
from rlhf.serving.transfers import Transfer

T = TypeVar("T")

_TOLERANCE = {True: 0.02, False: 0.2}
"""In mean nats a token: where both sides compute in fp32, and otherwise."""


class _Published(NamedTuple):
    version: Version
    name: str


class _Begun(NamedTuple):
    version: Version
    drawn: Future[list[Drawn]]


@dataclass
class Serving:
    """A `Backend`. The main rank asks for the whole batch, and each rank reads its share again."""

    settings: VLLMConfig
    engine: Engine
    actor: Learner
    vocabulary: Vocabulary
    servers: Servers
    needs: Needs
    transfer: Transfer
    canary: Canary
    decoding: Backend
    """For what the servers cannot or need not sample."""
    judged_there: list[Placed]
    """The models whose probes and evaluations the servers sample."""
    note: Callable[[str], None]

    def __post_init__(self) -> None:
        self._ranks = self.engine.ranks
        self._published: _Published | None = None
        self._begun: dict[tuple, _Begun] = {}  # on the main rank, by their seeds
        self._is_failing = False

    def floor(self, tokens: int, spelled_markers: Sequence[str]) -> Floor:
        if tokens:
            self.note(
                f"Under vLLM the floor of {tokens} counts every token, and holds back only end tokens. An "
                "answer that gets past it with little content still ranks last."
            )
        return TokenFloor(self.vocabulary, tokens)

    def answers(self, model: Placed, order: Order) -> list[Answer]:
        if order.is_for_training:
            return self._retrying(partial(self.attempt, model, order))
        if model in self.judged_there:
            try:
                return self._retrying(partial(self.attempt, model, order))
            except ServerError as error:  # a run that has trained to its end should not lose its export
                if any(self._ranks.gather(signals.is_overdue())):
                    raise
                self._ranks.on_main(self._make_way)
                self.note(f"{error} From here on the judge uses our own decoder.")
                self.judged_there = []
        return self.decoding.answers(model, order)

    def begin(self, order: Order, then: WhenSampled) -> None:
        def sample(name: str) -> list[Drawn]:
            drawn = completions.sample(self.servers.clients, name, order, self.vocabulary)
            tokens = [each.tokens for each in drawn]
            pairs = zip(order.prompts, tokens, strict=True)
            then(order.prompts, ["".join(self.vocabulary.answer(p.tokens, own)) for p, own in pairs], tokens)
            return drawn

        published = self._retrying(self._publish)
        if published and self._ranks.is_main and tuple(order.seeds) not in self._begun:
            (future,) = threads.start([partial(sample, published.name)], 1)
            self._begun[tuple(order.seeds)] = _Begun(published.version, future)

    def connect(self) -> None:
        self._published = None
        self._ranks.on_main(self._start_servers)
        is_exact = self._ranks.on_main(lambda: self.servers.is_fp32) and self.engine.dtype == torch.float32
        self._tolerance = self.settings.tolerance or _TOLERANCE[is_exact]

    def confirm_start(self) -> None:
        """That the servers hold what an adapter is to be put on. The actor has to be at its start."""
        name = self._ranks.on_main(lambda: self.servers.model)
        with self._awake():
            self._confirm(name, self.canary.read(self.actor))

    def attempt(self, model: Placed, order: Order) -> list[Answer]:
        """At `answers`, with no second try."""
        if not (found := self._ranks.on_main(partial(self._take_begun, order))):
            with self._awake():
                if not (published := self._publish()):
                    return self.decoding.answers(model, order)  # which reports the actor's logits
                ask = partial(self._sample, published.name if model is self.actor else None, order)
                found = published.version, self._ranks.on_main(ask)
        version, drawn = found
        share = self._ranks.share
        own = replace(order, prompts=share(order.prompts), seeds=share(order.seeds))
        answers = as_answers(own, share(drawn), self.vocabulary)
        # Only the text of a greedy probe is used.
        rows = [row for row, seed in enumerate(own.seeds) if seed]
        read = read_again(model, [answers[row] for row in rows], order.distribution, version)
        if version == self.actor.version:
            self._require_agreement(read)
        for row, answer in zip(rows, read, strict=True):
            is_corrected = self.settings.max_weight is not None
            answers[row] = answer if is_corrected else replace(answer, logprobs=answers[row].logprobs)
        return answers

    def close(self) -> None:
        if self._ranks.is_main:
            self.transfer.forget()
            self.servers.close()

    def _retrying(self, work: Callable[[], T]) -> T:
        faults = 0
        while True:
            try:
                if self._is_failing:
                    self.connect()
                    self._is_failing = False
                return work()
            except ServerFault as fault:
                faults, self._is_failing = faults + 1, True
                if faults > self.settings.retries:
                    raise ServerError(f"{fault} Gave up after {faults} attempt(s).") from None
                self.note(f"{fault} Trying again.")

    def _make_way(self) -> None:
        """For our own decoder, which needs the memory of a server that shares its GPU."""
        with suppress(ServerError):
            self.servers.set_asleep(self.needs.sleep)

    def _start_servers(self) -> None:
        self._begun.clear()
        self.transfer.forget()
        self.servers.start(self.needs, self.vocabulary.tokenizer)

    def _publish(self) -> _Published | None:
        """None if the actor's logits are not finite, which a server would only report as its own error."""
        if self._published and self._published.version == self.actor.version:
            return self._published
        reading = self.canary.read(self.actor)
        if not all(self._ranks.gather(bool(np.isfinite(reading).all()))):
            return None
        self._ranks.on_main(self._let_batches_finish)
        self._published, name = None, self.transfer.send()
        self._confirm(name, reading)
        self._published = _Published(self.actor.version, name)
        return self._published

    def _confirm(self, name: str, reading: np.ndarray) -> None:
        confirm = partial(self.canary.confirm, model=name, actor=reading, tolerance=self._tolerance)
        self._ranks.on_main(lambda: self.servers.each(confirm))

    def _let_batches_finish(self) -> None:
        """No answer may span two versions. Those of weights that were undone are thrown away."""
        for seeds, begun in list(self._begun.items()):
            result_of(begun.drawn)
            if not self.actor.version.follows(begun.version):
                del self._begun[seeds]

    def _take_begun(self, order: Order) -> tuple[Version, list[Drawn]] | None:
        if not (begun := self._begun.pop(tuple(order.seeds), None)):
            return None
        drawn = result_of(begun.drawn)
        return (begun.version, drawn) if self.actor.version.follows(begun.version) else None

    def _sample(self, name: str | None, order: Order) -> list[Drawn]:
        """With no name, from the model that the adapters are put on."""
        servers = self.servers
        sample = partial(completions.sample, servers.clients, name or servers.model, order, self.vocabulary)
        return result_of(threads.start([sample], 1)[0])

    def _require_agreement(self, answers: Sequence[Answer]) -> None:
        gaps = [answer.logprobs - answer.served.logprobs for answer in answers if answer.served]
        own = torch.cat([torch.zeros(0, device=self.engine.device), *gaps])
        total, tokens = self._ranks.sum(torch.stack([own.abs().sum(), own.new_tensor(len(own))])).tolist()
        if total > self._tolerance * tokens:
            raise ServerFault(
                f"vLLM's log-probabilities of its answers are {total / tokens:.2g} nats a token from the "
                f"actor's, and vllm.tolerance is {self._tolerance:g}. Start it with --logprobs-mode "
                "processed_logprobs and no --logits-processors. If it is quantised, raise the tolerance."
            )

    @contextmanager
    def _awake(self) -> Iterator[None]:
        """A server that shares a GPU has the memory that training needs only during a step."""
        if not self.needs.sleep:
            yield
            return
        self.actor.make_room()
        self._ranks.together(torch.cuda.empty_cache)
        self._ranks.on_main(partial(self.servers.set_asleep, False))
        yield
        self._ranks.on_main(partial(self.servers.set_asleep, True))
