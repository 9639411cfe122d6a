"""Time and memory of loading prompts, against the size of the file.

    python benchmarks/data_loading.py [--counts 100000 1000000] [--formats jsonl csv json]

Each load runs in a new process, so that its peak memory is its own. Needs Linux.
"""

import argparse
import csv
import json
import random
import resource
import tempfile
import time
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path

import psutil

from rlhf.config.data import DataConfig
from rlhf.data.prompts import load_prompts

TEXT = "please explain why how the a small river city music history of in and works changed over time simply"


def rows(count: int) -> Iterator[dict[str, str]]:
    chance, words = random.Random(0), TEXT.split()
    for number in range(count):
        question = " ".join(chance.choices(words, k=chance.randint(8, 24)))
        yield {"prompt": f"Question {number}: {question}?", "answer": str(number % 97)}


def write(path: Path, count: int) -> None:
    with path.open("w", newline="") as file:
        if path.suffix == ".csv":
            writer = csv.DictWriter(file, ["prompt", "answer"])
            writer.writeheader()
            writer.writerows(rows(count))
        elif path.suffix == ".jsonl":
            file.writelines(f"{json.dumps(row)}\n" for row in rows(count))
        else:
            file.writelines(f"{',' if at else '['}\n{json.dumps(row)}" for at, row in enumerate(rows(count)))
            file.write("]")


def measure(path: Path, tokenizer_name: str) -> tuple[float, float, float]:
    """Seconds, CPU seconds, and the megabytes that loading adds at its peak."""
    from transformers import AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(tokenizer_name)
    memory, wall, cpu = psutil.Process().memory_info().rss, time.perf_counter(), time.process_time()
    load_prompts(DataConfig(path=str(path)), tokenizer, seed=0)
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
    return time.perf_counter() - wall, time.process_time() - cpu, (peak - memory) / 1e6


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--counts", type=int, nargs="+", default=[100_000, 1_000_000])
    parser.add_argument("--formats", nargs="+", choices=["jsonl", "csv", "json"], default=["jsonl"])
    parser.add_argument("--tokenizer", default="distilbert/distilgpt2")
    options = parser.parse_args()
    print("| Format | Prompts | File, MB | Time, s | CPU time, s | Added peak memory, MB |")
    print("| --- | ---: | ---: | ---: | ---: | ---: |")
    for suffix in options.formats:
        for count in options.counts:
            with (
                tempfile.TemporaryDirectory() as folder,
                ProcessPoolExecutor(1, get_context("spawn")) as pool,
            ):
                path = Path(folder) / f"prompts.{suffix}"
                write(path, count)
                wall, cpu, memory = pool.submit(measure, path, options.tokenizer).result()
                size = path.stat().st_size / 1e6
            print(
                f"| {suffix} | {count:,} | {size:.1f} | {wall:.1f} | {cpu:.1f} | {memory:.0f} |", flush=True
            )


if __name__ == "__main__":
    main()
