"""One command for anyone with a GPU: OPT-1.3b and OPT-350m shapes, with random weights, in fp16 and bf16.

python -m benchmarks.gpu_check [key.path=value ...]

Full fine-tuning on one card needs about 40 GB. On a smaller one add actor.lora_rank=16 critic.lora_rank=16.
"""

import argparse
import shutil
import sys
import tempfile
from pathlib import Path
from statistics import median

import torch

from benchmarks.shapes import write_reported_setup
from benchmarks.timing import in_fresh_process, time_our_steps
from rlhf.engine.start import choose_dtype
from rlhf.guards.precision import describe_device


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tiny", action="store_true", help="tiny shapes, to try this script without a GPU")
    parser.add_argument("overrides", nargs="*")
    arguments = parser.parse_args()
    on_gpu = torch.cuda.is_available()
    if not on_gpu and not arguments.tiny:
        parser.error("found no GPU; add --tiny to try the script on a CPU")
    device = describe_device(torch.device("cuda" if on_gpu else "cpu"))
    all_well = True
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        in_fresh_process(
            write_reported_setup, folder, *(("tiny", "tiny") if arguments.tiny else ("1.3b", "350m", 6))
        )
        for dtype in ("fp16", "bf16"):
            if choose_dtype(dtype, device, on_gpu)[0] != dtype:
                print(f"{dtype}: not on {device.name or device.kind}")
                continue
            settings = {
                "output_dir": str(folder / dtype),
                "actor": {"model": str(folder / "actor")},
                "reward": {"model": str(folder / "reward")},
                "data": {"path": str(folder / "prompts.jsonl")},
                "generation": {"max_answer_tokens": 4 if arguments.tiny else 256},
                "train": {"steps": 12, "batch_size": 4, "dtype": dtype},
                "guards": {"probe_answers": 16},
            }
            timings = in_fresh_process(time_our_steps, settings, arguments.overrides)
            shutil.rmtree(folder / dtype)
            applied = [row for row in timings.rows if row["applied"]]
            seconds = median(step["step"] for step in timings.steps)
            mismatch = max((row["logprob_mismatch"] for row in applied), default=float("nan"))
            all_well &= bool(timings.healthy and applied)
            print(
                f"{dtype} on {device.name or device.kind}: {seconds:.2f} s a step, "
                f"peak {timings.peak_gb:.1f} GB, {len(applied)} of {len(timings.rows)} updates applied, "
                f"logprob_mismatch {mismatch:.2g}, "
                f"{'healthy' if timings.healthy else 'UNHEALTHY'}"
            )
    return 0 if all_well else 3


if __name__ == "__main__":
    sys.exit(main())
