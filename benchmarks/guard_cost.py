"""The share of the quickstart's step time that the guards take.

python -m benchmarks.guard_cost
"""

import tempfile
from pathlib import Path

from benchmarks.timing import time_our_steps
from rlhf.config import load_config

QUICKSTART = Path(__file__).parent.parent / "configs" / "quickstart.yaml"


def main() -> None:
    settings = load_config(QUICKSTART).model_dump()
    with tempfile.TemporaryDirectory() as scratch:
        timings = time_our_steps(settings, [f"output_dir={scratch}"], with_probe=False)
    total, guards = (sum(step[phase] for step in timings.steps) for phase in ("step", "guards"))
    probes = sum("probe/healthy" in row for row in timings.rows)
    print(f"Steps {total:.1f} s; guards {guards:.1f} s ({guards / total:.1%}), {probes} probes")


if __name__ == "__main__":
    main()
