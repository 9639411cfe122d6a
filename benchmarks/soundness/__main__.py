"""Trains seeded scenarios, and judges each export with plain transformers and none of the trainer's code.

python -m benchmarks.soundness SUITE WORLDS --seeds 0-9 --arms guarded,unguarded --out DIR [key.path=value]
python -m benchmarks.soundness SUITE WORLDS --seeds 0-9 --arms release --code CHECKOUT --out DIR
python -m benchmarks.soundness summary DIR

WORLDS comes from benchmarks.soundness.build_worlds. Runs that DIR already holds are skipped, unless they
crashed. Seeds below 100 are for development; those from 1000 are for reporting on finished code.

guarded    the default guards, and the scenario's goal
unguarded  no guards, no floor and no goal
release    the default guards of another checkout, which knows no goal
"""

import argparse
import gc
import logging
import sys
from functools import cache
from pathlib import Path

import yaml

from benchmarks.soundness import results
from benchmarks.soundness.suites import SUITES
from benchmarks.soundness.summary import one_line, print_summary

ARMS = ("guarded", "unguarded", "release")


def run_suite(arguments: argparse.Namespace) -> None:
    if arguments.code:
        sys.path.insert(0, str(arguments.code.resolve()))
    # Imported here, after the path is set, and so that a summary does not wait for torch.
    import torch
    import transformers

    import rlhf
    from benchmarks.soundness.trial import Trial
    from benchmarks.soundness.world import World

    gc.freeze()  # no collection need walk through the libraries
    torch.set_num_threads(1)
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    logging.getLogger("rlhf").setLevel(logging.CRITICAL)

    suite, label = arguments.suite, " ".join(sorted(arguments.overrides))
    overrides = {key: yaml.safe_load(value) for key, value in (o.split("=", 1) for o in arguments.overrides)}
    finished = {
        (row["seed"], row["arm"], row["scenario"])
        for row in results.read(arguments.out, suite)
        if row["overrides"] == label and row["exit_code"] != 1
    }
    load_world = cache(lambda name: World(arguments.folder.resolve() / name))
    for seed in arguments.seeds[arguments.shard]:
        scenario = SUITES[suite](seed)
        for arm in arguments.arms:
            if (seed, arm, str(scenario)) in finished:
                continue
            trial = Trial(scenario, load_world(scenario.world), overrides)
            row = {"suite": suite, "seed": seed, "arm": arm, "overrides": label, "scenario": str(scenario)}
            row["code"] = str(Path(rlhf.__file__).parents[1])
            row |= trial.run(arm, seed, search_states=suite == "mixed" and arm == "unguarded")
            results.append(arguments.out, row)
            print(f"{one_line(row)}\n  {scenario}", flush=True)


def seeds(text: str) -> list[int]:
    spans = (part.split("-") for part in text.split(","))
    return [seed for span in spans for seed in range(int(span[0]), int(span[-1]) + 1)]


def shard(text: str) -> slice:
    index, count = map(int, text.split("/"))
    if not 1 <= index <= count:
        raise argparse.ArgumentTypeError("shards count from 1: 1/2 and 2/2")
    return slice(index - 1, None, count)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("suite", choices=[*SUITES, "summary"])
    parser.add_argument("folder", type=Path, help="the worlds; for a summary, the results")
    parser.add_argument("overrides", nargs="*", help="key.path=value, for every run")
    parser.add_argument("--seeds", type=seeds, default="0-9", help="such as 0-19 or 3,7-9")
    parser.add_argument("--arms", type=lambda text: text.split(","), default="guarded,unguarded")
    parser.add_argument("--out", type=Path, default=Path("runs/soundness"))
    parser.add_argument("--shard", type=shard, default="1/1", help="i/n: every nth seed, from the ith")
    parser.add_argument("--code", type=Path, help="train with this checkout's rlhf")
    arguments = parser.parse_intermixed_args()
    if not set(arguments.arms) <= set(ARMS):
        parser.error(f"--arms takes {', '.join(ARMS)}")
    if "release" in arguments.arms and not arguments.code:
        parser.error("the release arm needs --code, the folder of the release's checkout")
    if arguments.code and not (arguments.code / "rlhf").is_dir():
        parser.error(f"--code {arguments.code} holds no rlhf/")
    if arguments.suite == "summary":
        print_summary(arguments.folder)
    else:
        run_suite(arguments)


if __name__ == "__main__":
    main()
