"""The run's servers, which only the main rank talks to. Nothing here is collective."""

import time
from collections.abc import Callable, Sequence
from concurrent.futures import FIRST_EXCEPTION, Future, wait
from functools import partial
from typing import Any, TypeVar

from rlhf.config.vllm import VLLMConfig
from rlhf.core import signals
from rlhf.core.errors import ServerError
from rlhf.rewards import threads
from rlhf.serving.client import Client
from rlhf.serving.needs import Needs
from rlhf.serving.process import ServerProcess

T = TypeVar("T")

_POLL_SECONDS, _SECONDS_BETWEEN_NOTES = 0.2, 60


class Servers:
    def __init__(
        self,
        addresses: Sequence[str],
        processes: Sequence[ServerProcess],
        settings: VLLMConfig,
        note: Callable[[str], None],
    ) -> None:
        """`addresses` are of those that are running, and `processes` are the run's own."""
        self._processes, self._settings, self._note = processes, settings, note
        self.clients = [
            Client(address, settings.timeout) for address in (*addresses, *(p.address for p in processes))
        ]
        self._is_asleep = False

    def start(self, needs: Needs, tokenizer: Any) -> None:
        """Also after a fault: those of the run's own are started afresh, and the others are waited for."""
        for process in self._processes:
            process.start()
        self._wait_until_up()
        models = self.each(partial(needs.check, tokenizer=tokenizer))
        if len(names := {str(model["served_model_name"]) for model in models}) > 1:
            raise ServerError("The servers in generation.url name their model differently. Start them alike.")
        self.model = names.pop()
        self.is_fp32 = all(model["dtype"] == "torch.float32" for model in models)
        self._is_asleep = needs.sleep and not self._processes  # an earlier run may have left it so

    def each(self, work: Callable[[Client], T]) -> list[T]:
        return results_of(threads.start([partial(work, each) for each in self.clients], len(self.clients)))

    def set_asleep(self, asleep: bool) -> None:
        if asleep != self._is_asleep:
            self.each(lambda client: client.post("/sleep" if asleep else "/wake_up"))
            self._is_asleep = asleep

    def close(self) -> None:
        for process in self._processes:
            process.stop()
        for client in self.clients:
            if self._is_asleep and not self._processes:
                client.tidy("/wake_up")
            client.close()

    def _wait_until_up(self) -> None:
        began, limit, next_note = time.monotonic(), self._settings.start_timeout, 0.0
        for client in self.clients:
            while not client.is_up():
                for process in self._processes:
                    process.require_running()
                _give_up_if_interrupted()
                if (waited := time.monotonic() - began) > limit:
                    raise ServerError(f"{client.name} is not up after vllm.start_timeout, {limit:g} s.")
                if waited >= next_note:
                    self._note(f"{client.name} is not up yet: waiting for up to {limit - waited:.0f} s.")
                    next_note += _SECONDS_BETWEEN_NOTES
                time.sleep(_POLL_SECONDS)


def results_of(futures: Sequence[Future[T]]) -> list[T]:
    """Or the first error. Requests are made in other threads, so this one can end the run if they hang."""
    while waiting := wait(futures, _POLL_SECONDS, FIRST_EXCEPTION).not_done:
        for future in futures:
            if future not in waiting:
                future.result()
        _give_up_if_interrupted()
    return [future.result() for future in futures]


def result_of(future: Future[T]) -> T:
    return results_of([future])[0]


def _give_up_if_interrupted() -> None:
    if signals.is_overdue():
        raise ServerError("vLLM's reply was not waited for.")
