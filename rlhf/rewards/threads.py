"""Calls in daemon threads. A ThreadPoolExecutor would keep the process alive while a reward hangs."""

from collections.abc import Callable, Sequence
from concurrent.futures import Future
from queue import SimpleQueue
from threading import Thread
from typing import TypeVar

T = TypeVar("T")


def start(calls: Sequence[Callable[[], T]], at_once: int) -> list[Future[T]]:
    """Begins the calls in order. After one has failed, those that have not begun are cancelled."""
    futures: list[Future[T]] = [Future() for _ in calls]
    waiting: SimpleQueue[int | None] = SimpleQueue()
    workers = min(at_once, len(calls))
    for place in [*range(len(calls)), *[None] * workers]:
        waiting.put(place)

    def work() -> None:
        while (place := waiting.get()) is not None:
            if futures[place].set_running_or_notify_cancel():
                try:
                    futures[place].set_result(calls[place]())
                except BaseException as error:
                    futures[place].set_exception(error)
                    cancel(futures[place:])

    for _ in range(workers):
        Thread(target=work, daemon=True).start()
    return futures


def cancel(futures: Sequence[Future[T]]) -> None:
    for future in futures:
        future.cancel()


def side_by_side(calls: Sequence[Callable[[], T]], at_once: int) -> list[T]:
    """Their results, or the error of the first that fails. One at a time, they stay in this thread."""
    if at_once == 1:
        return [call() for call in calls]
    futures = start(calls, at_once)
    try:
        return [future.result() for future in futures]
    finally:
        cancel(futures)
