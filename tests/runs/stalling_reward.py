"""A reward that stalls where an environment variable says, and prints as it works."""

import os
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

if gate := os.environ.get("LOAD_ONCE_THERE_IS"):
    print("loading slowly", flush=True)
    while not Path(gate).exists():
        time.sleep(0.05)


def score(completions):
    print("scoring", flush=True)
    metrics = Path(os.environ.get("HANG_AFTER_TWO_ROWS_OF", "/absent"))
    if metrics.exists() and metrics.read_text().count("\n") == 2:
        print("hanging", flush=True)
        if "IN_A_THREAD" in os.environ:
            ThreadPoolExecutor().submit(time.sleep, 10_000).result()
        while True:
            with suppress(Exception):
                time.sleep(10_000)
    return [len(answer) for answer in completions]
