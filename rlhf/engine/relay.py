"""Passes one rank's signal on to the others, outside any collective call.

DeepSpeed's launcher signals one rank at a time, and kills it before it turns to the next. That rank may be
waiting in compiled code for another, whose reward hangs and which has heard nothing.
"""

import signal
import socket
import threading
import time
from collections.abc import Collection, Iterator
from contextlib import contextmanager, suppress
from uuid import uuid4

import torch.distributed as dist

from rlhf.core import signals
from rlhf.engine.ranks import Ranks

_POLL_SECONDS = 0.25


@contextmanager
def relaying(numbers: Collection[int], ranks: Ranks) -> Iterator[None]:
    """Collective."""
    if ranks.size == 1 or not numbers:
        yield
        return
    # A new key each time, since the store may outlive this run and this process.
    store, key = dist.distributed_c10d._get_default_store(), f"rlhf/signal/{ranks.gather(uuid4().hex)[0]}"
    ended, (heard, told) = threading.Event(), socket.socketpair()
    told.setblocking(False)

    def listen() -> None:
        while received := heard.recv(1):
            if received[0] in numbers:
                signals.caught.setdefault(received[0], time.monotonic())

    def relay() -> None:
        with suppress(RuntimeError):  # the store goes with the first node
            while not ended.wait(_POLL_SECONDS):
                if signals.caught:
                    store.set(key, str(max(signals.caught.copy())))
                    return
                if store.check([key]):
                    signals.caught.setdefault(int(store.get(key)), time.monotonic())
                    return

    # A signal's number is written there at once, though its handler has to wait for the main thread.
    before = signal.set_wakeup_fd(told.fileno(), warn_on_full_buffer=False)
    # Two threads, since a call to a store on a frozen node never returns.
    listener, relayer = (threading.Thread(target=work, daemon=True) for work in (listen, relay))
    listener.start()
    relayer.start()
    try:
        yield
    finally:
        signal.set_wakeup_fd(before)
        ended.set()
        told.close()
        listener.join()
        relayer.join(5)
        heard.close()
