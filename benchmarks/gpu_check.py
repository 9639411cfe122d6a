"""A quarter of an hour on a GPU, offline: true shapes with random weights, in fp16 and bf16.

python -m benchmarks.gpu_check [--only SECTION] [key.path=value ...]

It needs 50 GB on the card and 40 GB of disk in TMPDIR. See docs/gpu.md.
"""

import argparse
import gc
import sys
import tempfile
import time
import traceback
from pathlib import Path

import torch
import transformers

from benchmarks.gpu import large, paths, runs, serving
from benchmarks.gpu.bench import DEVICE, Bench
from benchmarks.measuring import quieten

SECTIONS = {
    "paths": paths.fast_paths,
    "decoding": paths.decoding,
    "steps": runs.steps,
    "long": large.long_answers,
    "qlora": large.qlora,
    "experts": large.experts,
    "recovery": runs.recovery,
    "zero": runs.zero,
    "vllm": serving.vllm,
}


def run_section(name: str, bench: Bench) -> bool:
    """A failure ends only its own section: the time on the machine is short."""
    print(f"\n== {name}", flush=True)
    start, all_well = time.monotonic(), True
    try:
        for passed, line in SECTIONS[name](bench):
            outcome = "not run" if passed is None else "ok" if passed else "FAILED"
            print(f"{outcome:8}{line}", flush=True)
            all_well &= outcome != "FAILED"
    except Exception:
        print("FAILED ", traceback.format_exc(limit=-12))
        all_well = False
    gc.collect()
    torch.cuda.empty_cache()
    print(f"({time.monotonic() - start:.0f} s)", flush=True)
    return all_well


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tiny", action="store_true", help="tiny shapes, to rehearse without a GPU")
    parser.add_argument("--only", action="append", choices=SECTIONS)
    parser.add_argument("overrides", nargs="*")
    arguments = parser.parse_args()
    if DEVICE.type == "cpu" and not arguments.tiny:
        parser.error("found no GPU; add --tiny to rehearse on a CPU")
    quieten()
    device = torch.cuda.get_device_name() if DEVICE.type == "cuda" else "CPU"
    print(f"{device}, torch {torch.__version__}, transformers {transformers.__version__}")
    with tempfile.TemporaryDirectory() as scratch:
        bench = Bench(Path(scratch), arguments.tiny, arguments.overrides)
        passed = [run_section(name, bench) for name in arguments.only or SECTIONS]
    return 0 if all(passed) else 3


if __name__ == "__main__":
    sys.exit(main())
