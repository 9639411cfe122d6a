"""Passes one rank's signal on to the others, outside any collective call.

DeepSpeed's launcher signals one rank at a time, and kills it before it turns to the next. That rank may be
waiting in compiled code for another, whose reward hangs and which has heard nothing.
"""

import itertools
import signal
import socket
import threading
import time
from collections.abc import Collection, Iterator
from contextlib import contextmanager, suppress

import torch.distributed as dist

from rlhf.core import signals
from rlhf.engine.ranks import Ranks

_runs = itertools.count()


@contextmanager
def relaying(numbers: Collection[int], ranks: Ranks) -> Iterator[None]:
    """Collective."""
    if ranks.size == 1 or not numbers:
        yield
        return
    store, key = dist.distributed_c10d._get_default_store(), f"rlhf/signal/{next(_runs)}"
    heard, told = socket.socketpair()
    heard.settimeout(0.5)
    told.setblocking(False)

    def relay() -> None:
        with suppress(RuntimeError):  # the store goes with the first rank
            while not store.check([key]):
                with suppress(TimeoutError):
                    if not (received := heard.recv(1)):
                        return
                    if received[0] in numbers:
                        store.set(key, str(received[0]))
            signals.caught.setdefault(int(store.get(key)), time.monotonic())

    # A signal's number is written there at once, though its handler has to wait for the main thread.
    before = signal.set_wakeup_fd(told.fileno(), warn_on_full_buffer=False)
    thread = threading.Thread(target=relay, daemon=True)
    thread.start()
    try:
        yield
    finally:
        signal.set_wakeup_fd(before)
        told.close()
        thread.join()
        heard.close()
