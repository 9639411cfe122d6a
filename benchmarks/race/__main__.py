"""Our GRPO beside TRL's, on the same prompts, answers a step and rate, in fp32. Needs `trl==1.20.0`.

python -m benchmarks.race FOLDER [--tasks owners,sums] [--seeds 0-2] [--sides ours,trl] [--steps N]
    [--trl field=value] [key.path=value ...]

FOLDER keeps the tiny models, the runs and race.jsonl. A run that it already holds is skipped.
The seconds mean something only on an idle machine.
"""

import argparse
from itertools import product
from pathlib import Path

from benchmarks.measuring import quieten
from benchmarks.race.runs import SIDES, run
from benchmarks.race.table import lines
from benchmarks.race.tasks import TASKS
from benchmarks.verifiable.__main__ import seeds


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("folder", type=Path)
    parser.add_argument("overrides", nargs="*", default=[], metavar="key.path=value")
    parser.add_argument("--trl", action="append", default=[], metavar="field=value")
    parser.add_argument("--tasks", type=lambda text: text.split(","), default=list(TASKS))
    parser.add_argument("--seeds", type=seeds, default=[0, 1, 2])
    parser.add_argument("--sides", type=lambda text: text.split(","), default=list(SIDES))
    parser.add_argument("--steps", type=int, help="end the process after this many")
    parser.add_argument("--only-last", action="store_true", help="measure only the export")
    args = parser.parse_intermixed_args()
    for asked, known in ((args.tasks, TASKS), (args.sides, SIDES)):
        if unknown := [name for name in asked if name not in known]:
            parser.error(f"{', '.join(unknown)}: not one of {', '.join(known)}")
    quieten()
    overrides = {"ours": args.overrides, "trl": args.trl}
    for task in map(TASKS.get, args.tasks):
        steps = args.steps or task.steps
        records = [
            run(task, args.folder, side, seed, steps, overrides[side], args.only_last)
            for seed, side in product(args.seeds, args.sides)
        ]
        print(*lines(records), sep="\n", flush=True)


if __name__ == "__main__":
    main()
