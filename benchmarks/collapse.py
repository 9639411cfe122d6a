"""The collapse and its cure over several seeds, on the demo's models or on those of hh_world.

python -m benchmarks.collapse [--world FOLDER] [--seeds 5] [--guarded-only] [key.path=value ...]
python -m benchmarks.collapse --world FOLDER --measure RUN_DIR
"""

import argparse
import tempfile
from pathlib import Path
from statistics import fmean

from transformers import AutoTokenizer

import rlhf
from benchmarks.measuring import deepspeed_chat_scores, gain, quieten, read_rows, sample_plainly
from rlhf.config import load_config, with_overrides
from rlhf.data.prompts import load_prompts
from rlhf.demo.world import UNGUARDED, build_world, settings

ANSWERS = 400


def measure_export(world: Path, run_dir: Path) -> dict[str, float]:
    """The exported actor beside the reference, on the run's held-out prompts."""
    config = load_config(run_dir / "config.yaml")
    held_out = load_prompts(config.data, AutoTokenizer.from_pretrained(world / "actor"), config.seed).held_out
    prompts = [held_out[index % len(held_out)].text for index in range(ANSWERS)]
    limit = config.generation.max_answer_tokens
    actor, reference = (sample_plainly(folder / "actor", prompts, limit) for folder in (run_dir, world))
    return {
        "empty": actor.empty,
        "reference_empty": reference.empty,
        "words": actor.length,
        "reference_words": reference.length,
        "gain": gain(*(deepspeed_chat_scores(world / "reward", answers) for answers in (actor, reference))),
        "collapse_alarms": sum(
            event["kind"] == "eos_collapse" for event in read_rows(run_dir / "events.jsonl")
        ),
    }


def empty_after_step_200(run_dir: Path) -> float:
    return fmean(row["empty_share"] for row in read_rows(run_dir / "metrics.jsonl") if row["step"] > 200)


def _line(figures: dict[str, float]) -> str:
    return "  ".join(f"{name} {value:.3g}" for name, value in figures.items())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--world", type=Path, help="default: the demo's")
    parser.add_argument("--seeds", type=int, default=5)
    parser.add_argument("--guarded-only", action="store_true")
    parser.add_argument("--measure", type=Path, help="measure this finished run instead of training")
    parser.add_argument("overrides", nargs="*")
    arguments = parser.parse_args()
    quieten()
    if arguments.measure:
        print(_line(measure_export(arguments.world, arguments.measure)))
        return
    for seed in range(arguments.seeds):
        with tempfile.TemporaryDirectory() as scratch:
            world = arguments.world or Path(scratch, "world")
            if not arguments.world:
                build_world(world)
            guarded = rlhf.train(
                with_overrides(settings(world, Path(scratch, "on"), seed), arguments.overrides)
            )
            figures = measure_export(world, guarded.output_dir)
            if not arguments.guarded_only:
                overrides = [*arguments.overrides, *UNGUARDED]
                unguarded = rlhf.train(with_overrides(settings(world, Path(scratch, "off"), seed), overrides))
                figures["unguarded_empty"] = empty_after_step_200(unguarded.output_dir)
            print(f"seed {seed}  {guarded.status}  {_line(figures)}", flush=True)


if __name__ == "__main__":
    main()
