"""How a step's time and memory grow with the batch, the length and the number of steps.

python -m benchmarks.scaling
"""

import tempfile
from pathlib import Path
from statistics import median

from benchmarks import shapes
from benchmarks.timing import Timings, in_fresh_process, time_our_steps
from rlhf.demo.dialogues import prompts


def measure(folder: Path, name: str, batch: int, turns: int, answer_tokens: int, steps: int) -> Timings:
    shapes.write_prompts([prompt * turns for prompt in prompts()], folder / "prompts.jsonl")
    settings = {
        "output_dir": str(folder / name),
        "actor": {"model": str(folder / "actor")},
        "reward": {"model": str(folder / "reward")},
        "data": {"path": str(folder / "prompts.jsonl")},
        "generation": {"max_answer_tokens": answer_tokens},
        "train": {"steps": steps, "batch_size": batch},
        "guards": {"probe_answers": 8},
        "eval": {"answers": 8},
    }
    return in_fresh_process(time_our_steps, settings, [], False)


def main() -> None:
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        shapes.write_actor("tiny", folder / "actor")
        shapes.write_classifier("tiny", folder / "reward")
        for name, sizes in {"base": (8, 2, 32), "10× batch": (80, 2, 32), "4× length": (8, 8, 128)}.items():
            timings = measure(folder, name, *sizes, steps=4)
            seconds = median(step["step"] for step in timings.steps[1:])
            print(f"{name}: {seconds:.2f} s a step, peak {timings.peak_gb:.2f} GB", flush=True)
        resident = measure(folder, "long", 1, 1, 4, steps=1000).resident_gb
        by_hundred = (median(resident[start : start + 100]) for start in range(0, 1000, 100))
        print("Resident GB, by hundreds of steps:", *(f"{size:.2f}" for size in by_hundred))


if __name__ == "__main__":
    main()
