"""Held-out accuracy after GRPO on small verifiable tasks, with the guards on and off.

python -m benchmarks.verifiable FOLDER [--tasks sums,rotate,rota] [--seeds 0-2] [--arms guarded,unguarded]
    [key.path=value ...]

FOLDER keeps the starting models, the runs and results.jsonl. A run that it already holds is skipped.
"""

import argparse
from itertools import product
from pathlib import Path

import torch
from transformers.utils import logging

from benchmarks.verifiable.runs import ARMS, run
from benchmarks.verifiable.table import HEADER, line
from benchmarks.verifiable.tasks import TASKS


def seeds(text: str) -> list[int]:
    """`0-2,5` is 0, 1, 2 and 5."""
    spans = (part.split("-") for part in text.split(","))
    return [seed for span in spans for seed in range(int(span[0]), int(span[-1]) + 1)]


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("folder", type=Path)
    parser.add_argument("overrides", nargs="*", default=[], metavar="key.path=value")
    parser.add_argument("--tasks", type=lambda text: text.split(","), default=list(TASKS))
    parser.add_argument("--seeds", type=seeds, default=[0])
    parser.add_argument("--arms", type=lambda text: text.split(","), default=list(ARMS))
    args = parser.parse_intermixed_args()
    for asked, known in ((args.tasks, TASKS), (args.arms, ARMS)):
        if unknown := [name for name in asked if name not in known]:
            parser.error(f"{', '.join(unknown)}: not one of {', '.join(known)}")
    torch.set_num_threads(1)
    logging.disable_progress_bar()
    print(HEADER, flush=True)
    for name, seed, arm in product(args.tasks, args.seeds, args.arms):
        print(line(run(TASKS[name], args.folder, seed, arm, args.overrides)), flush=True)


if __name__ == "__main__":
    main()
