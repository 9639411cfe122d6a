"""The command line."""

import argparse
import importlib
import os
from pathlib import Path

from benchmarks import careless
from benchmarks.careless import records
from benchmarks.careless.reading import print_answers
from benchmarks.careless.summary import print_summary

ARMS = ("guarded", "unguarded")


def arms(text: str) -> list[str]:
    if not set(text.split(",")) <= set(ARMS):
        raise ValueError(text)
    return text.split(",")


def shard(text: str) -> slice:
    index, count = map(int, text.split("/"))
    if not 1 <= index <= count:
        raise ValueError(text)
    return slice(index - 1, None, count)


def parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description=careless.__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("folder", type=Path)
    action = parser.add_mutually_exclusive_group(required=True)
    action.add_argument("--group", choices=["development", "fresh"], help="train these scenarios")
    action.add_argument("--read", action="store_true", help="print the answers for a reader")
    action.add_argument("--summary", action="store_true", help="join labels.json with the results")
    parser.add_argument("--arms", type=arms, default=ARMS, help="default: guarded,unguarded")
    parser.add_argument("--shard", type=shard, default="1/1", help="as in 1/2: every second scenario")
    parser.add_argument("--only", metavar="NAME", help="train or read this scenario alone")
    parser.add_argument(
        "--override", action="append", default=[], metavar="KEY=VALUE", help="a setting for every run"
    )
    return parser.parse_args()


def train_group(args: argparse.Namespace) -> None:
    # One thread keeps processor seconds comparable. It has to be set before torch is loaded.
    os.environ.update(OMP_NUM_THREADS="1", MKL_NUM_THREADS="1", TOKENIZERS_PARALLELISM="false")
    from benchmarks.careless.training import run

    # Loaded by name, so that work on one group never touches the other.
    scenarios = importlib.import_module(f"benchmarks.careless.{args.group}").SCENARIOS
    if args.only and args.only not in [scenario.name for scenario in scenarios]:
        raise SystemExit(f"The group {args.group} has no scenario {args.only}.")
    for scenario in scenarios[args.shard]:
        for arm in args.arms:
            name = f"{scenario.name}.{arm}"
            if args.only in (None, scenario.name) and name not in records.results(args.folder):
                print(name, flush=True)
                run(args.folder.resolve(), scenario, arm, args.override)


def main() -> None:
    args = parse()
    if args.read:
        print_answers(args.folder, args.only)
    elif args.summary:
        print_summary(args.folder)
    else:
        train_group(args)


if __name__ == "__main__":
    main()
