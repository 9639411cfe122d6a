"""The stand-in in a process of its own."""

import sys
import time
from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path

from rlhf.serving.client import Client
from rlhf.serving.needs import Needs
from rlhf.serving.process import ServerProcess

COMMAND = f"{sys.executable} -m benchmarks.serving.stand_in"


@contextmanager
def stand_in(model: str, folder: Path) -> Iterator[tuple[str, Client]]:
    needs = Needs(model, length=512, adapter_rank=16, nccl=False, sleep=False)
    folder.mkdir(parents=True, exist_ok=True)
    process = ServerProcess(COMMAND, [model, *needs.flags], needs.environment, folder / "stand-in.log")
    process.start()
    try:
        with closing(Client(process.address, timeout=600)) as client:
            while not client.is_up():
                process.require_running()
                time.sleep(0.2)
            yield process.address, client
    finally:
        process.stop()
