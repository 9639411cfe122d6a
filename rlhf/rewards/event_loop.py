"""One event loop for the whole process: a module's semaphore or client binds to the first that it meets."""

import asyncio
import atexit
import os
from collections.abc import Awaitable, Sequence
from concurrent.futures import Future, wait
from contextlib import suppress
from functools import cache
from threading import Lock
from typing import Any

from rlhf.rewards import threads

_CREATING = Lock()


def await_all(awaitables: Sequence[Awaitable[Any]], at_once: int | None) -> list[Any]:
    """From any thread. The loop runs in a thread that waits for it, which by default is the main one."""
    with _CREATING:
        loop, running = _shared_loop(os.getpid())
    future = asyncio.run_coroutine_threadsafe(_gathered(awaitables, at_once or len(awaitables)), loop)
    try:
        if _inside_event_loop():  # a notebook's own loop occupies this thread
            threads.start([lambda: _run_until_done(future, loop, running)], 1)[0].result()
        else:
            _run_until_done(future, loop, running)
        return future.result()
    finally:
        future.cancel()  # calls that were given up on must let go of their semaphore


@cache
def _shared_loop(process: int) -> tuple[asyncio.AbstractEventLoop, Lock]:
    """A forked process needs its own. The lock is held by the thread that runs the loop."""
    loop = asyncio.new_event_loop()
    atexit.register(lambda: loop.is_running() or loop.close())
    return loop, Lock()


def _run_until_done(future: Future[Any], loop: asyncio.AbstractEventLoop, running: Lock) -> None:
    while not future.done():
        if not running.acquire(blocking=False):
            wait([future], timeout=0.01)
            continue
        try:
            future.add_done_callback(lambda _: loop.call_soon_threadsafe(loop.stop))
            with suppress(SystemExit):  # from a task, whose caller gets it as well
                loop.run_forever()
        finally:
            running.release()


async def _gathered(awaitables: Sequence[Awaitable[Any]], at_once: int) -> list[Any]:
    places = asyncio.Semaphore(at_once)

    async def in_turn(awaitable: Awaitable[Any]) -> Any:
        async with places:
            return await awaitable

    tasks = [asyncio.create_task(in_turn(awaitable)) for awaitable in awaitables]
    try:
        return await asyncio.gather(*tasks)
    finally:
        for task in tasks:
            task.cancel()


def _inside_event_loop() -> bool:
    try:
        asyncio.get_running_loop()
    except RuntimeError:
        return False
    return True
