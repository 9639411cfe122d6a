"""Trains tiny models under ZeRO-3 on two nodes, and kills and freezes them. It needs Linux, `ip` and root.

python -m benchmarks.two_nodes FOLDER [--only SCENARIO ...] [--ranks-per-node 2] [--world FOLDER]
"""

import argparse
import json
import sys
import time
from pathlib import Path

from benchmarks.two_nodes.cluster import cluster
from benchmarks.two_nodes.scenarios import Scenarios
from rlhf.toy.dialogues import preference_pairs
from rlhf.toy.world import build_world

SCENARIOS = (
    "undisturbed",
    "killed",
    "frozen",
    "three_ranks",
    "one_rank",
    "pipeline",
    "no_shared_disk",
    "first_frozen",
)
"""killed, three_ranks and one_rank compare with what undisturbed has left in the folder."""


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--only", nargs="+", choices=SCENARIOS, default=SCENARIOS)
    parser.add_argument("--ranks-per-node", type=int, default=2)
    parser.add_argument("--world", type=Path, help="The tiny models, if they have been built already.")
    options = parser.parse_args()
    folder = options.folder.absolute()
    (folder / "runs").mkdir(parents=True, exist_ok=True)
    world = (options.world or folder / "world").absolute()
    if not (world / "prompts.jsonl").exists():
        build_world(world)
    (folder / "pairs.jsonl").write_text("".join(json.dumps(pair) + "\n" for pair in preference_pairs()))
    failures = 0
    for name in options.only:
        start = time.monotonic()
        with cluster(folder) as nodes:
            scenarios = Scenarios(nodes, world, folder, (options.ranks_per_node,) * 2)
            try:
                outcome = f"passed: {getattr(scenarios, name)()}"
            except (AssertionError, RuntimeError, TimeoutError) as error:
                outcome, failures = f"FAILED: {error}", failures + 1
        print(f"{name} ({time.monotonic() - start:.0f} s) {outcome}", flush=True)
    return 1 if failures else 0


if __name__ == "__main__":
    sys.exit(main())
