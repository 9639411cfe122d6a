"""The collapse and its cure over several seeds, each of which builds the demo's models anew.

python -m benchmarks.collapse [key.path=value ...] [--seeds 0 1 2 3 4]
python -m benchmarks.collapse --world FOLDER [...]    # the defaults alone, on the models of hh_world
python -m benchmarks.collapse --world FOLDER --measure RUN_DIR
"""

import argparse
import tempfile
from dataclasses import replace
from pathlib import Path
from statistics import fmean

from transformers import AutoTokenizer

import rlhf
from benchmarks.measuring import deepspeed_chat_scores, gain, quieten, read_rows, sample_plainly
from rlhf.config import load_config, with_overrides
from rlhf.data.prompts import load_prompts
from rlhf.toy.world import GUARDED, UNGUARDED, build_world, settings

ANSWERS = 400
GUARDS_ALONE = (*UNGUARDED, "guards.enabled=true")
_RUNS = {"unguarded": UNGUARDED, "guards alone": GUARDS_ALONE, "guarded": GUARDED}


def measure_export(world: Path, run_dir: Path) -> dict[str, float]:
    """The exported actor beside the reference, on the run's held-out prompts."""
    config = load_config(run_dir / "config.yaml")
    held_out = load_prompts(config.data, AutoTokenizer.from_pretrained(world / "actor"), config.seed).held_out
    prompts = [held_out[index % len(held_out)].text for index in range(ANSWERS)]
    limit = config.generation.max_answer_tokens
    actor, reference = (sample_plainly(folder / "actor", prompts, limit) for folder in (run_dir, world))
    for stop in config.generation.stop_tokens:  # transformers leaves it in the text
        actor = replace(actor, texts=[text.removesuffix(str(stop)) for text in actor.texts])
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
    parser.add_argument("--seeds", type=int, nargs="+", default=range(5))
    parser.add_argument("--measure", type=Path, help="measure this finished run instead of training")
    parser.add_argument("overrides", nargs="*")
    arguments = parser.parse_args()
    quieten()
    if arguments.measure:
        print(_line(measure_export(arguments.world, arguments.measure)))
        return
    for seed in arguments.seeds:
        with tempfile.TemporaryDirectory() as scratch:
            world = arguments.world or Path(scratch, "world")
            if not arguments.world:
                build_world(world, seed)
            for name, overrides in ({"defaults": ()} if arguments.world else _RUNS).items():
                base = settings(world, Path(scratch, name), seed)
                result = rlhf.train(with_overrides(base, [*overrides, *arguments.overrides]))
                figures = measure_export(world, result.output_dir)
                if result.steps > 200:
                    figures["empty_after_step_200"] = empty_after_step_200(result.output_dir)
                actions = ",".join(sorted({event.action for event in result.events})) or "no action"
                print(f"seed {seed}  {name}  {result.status}  {actions}  {_line(figures)}", flush=True)


if __name__ == "__main__":
    main()
