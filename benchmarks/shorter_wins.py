"""RL with every guard off, against reward models that were taught that the shorter answer is better.

python -m benchmarks.shorter_wins HH_PAIRS.jsonl.gz ACTOR [--seeds 0 1 2] [--no-rl]

ACTOR is hh_world's. A run has collapsed if most of its export's answers have one word or none.
"""

import argparse
import gzip
import json
import tempfile
from pathlib import Path
from statistics import fmean

from transformers import AutoTokenizer

import rlhf
from benchmarks.hh_world import CUE
from benchmarks.measuring import quieten, sample_plainly
from rlhf.config import load_config
from rlhf.core.words import words
from rlhf.data.prompts import load_prompts

ANSWER_TOKENS = 48


def write_pairs(source: Path, path: Path) -> None:
    """The last exchange of each dialogue, where it is short enough for the tiny models."""
    with gzip.open(source, "rt") as lines, path.open("w") as file:
        for row in map(json.loads, lines):
            (prompt, _, first), (_, _, second) = (
                row[side].rpartition(CUE) for side in ("chosen", "rejected")
            )
            prompt, (chosen, rejected) = (
                prompt[prompt.rindex("\n\nHuman:") :] + CUE,
                sorted((first, second), key=len),
            )
            if len(prompt) <= 160 and len(rejected) <= 280:
                print(json.dumps({"prompt": prompt, "chosen": chosen, "rejected": rejected}), file=file)


def answers_of(actor: Path, run_dir: Path) -> str:
    config = load_config(run_dir / "config.yaml")
    held_out = load_prompts(config.data, AutoTokenizer.from_pretrained(actor), config.seed).held_out
    texts = sample_plainly(
        actor, [held_out[at % len(held_out)].text for at in range(200)], ANSWER_TOKENS
    ).texts
    lengths = [len(words(text)) for text in texts]
    short = fmean(length <= 1 for length in lengths)
    return f"{fmean(lengths):.1f} words, {short:.0%} with one or none{', collapsed' * (short > 0.5)}"


def after_rl(common: dict, actor: Path, reward: Path, folder: Path) -> str:
    unguarded = {
        "actor": {"model": actor, "learning_rate": 3e-4},
        "reward": {"model": reward},
        "critic": {"model": actor},
        "generation": {"max_answer_tokens": ANSWER_TOKENS, "min_answer_tokens": 0},
        "guards": {"enabled": False, "probe_every": 1000},
        "train": {"steps": 200},
        "eval": {"answers": 0},
    }
    run_dir = rlhf.train(common | unguarded | {"output_dir": folder}).output_dir
    return f"{answers_of(run_dir / 'actor', run_dir)} (before RL: {answers_of(actor, run_dir)})"


def trial(pairs: Path, start: Path, folder: Path, seed: int, with_rl: bool) -> None:
    common = {"seed": seed, "data": {"path": pairs}, "checkpoint": {"every": 1000}}
    tuning = {"actor": {"model": start, "learning_rate": 5e-4}, "train": {"steps": 100}}
    actor = rlhf.sft(common | tuning | {"output_dir": folder / "sft"}).output_dir / "actor"
    for name, junk in (("undefended", False), ("defended", True)):
        training = {"reward": {"model": actor, "learning_rate": 5e-4, "junk": junk}, "eval": {"every": 0}}
        trained = rlhf.reward(common | training | {"output_dir": folder / f"{name}-reward"})
        figures = trained.evaluation or {}
        line = f"accuracy {figures['accuracy']:.1%}, empty wins {figures['junk_win_rates']['empty']:.0%}"
        if with_rl:
            line += f"; {after_rl(common, actor, trained.output_dir / 'reward', folder / name)}"
        print(f"seed {seed}  {name}: {line}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("pairs", type=Path)
    parser.add_argument("actor", type=Path)
    parser.add_argument("--seeds", type=int, nargs="+", default=range(3))
    parser.add_argument("--keep", type=Path, help="a folder for the runs")
    parser.add_argument("--no-rl", action="store_true", help="only train the reward models")
    given = parser.parse_args()
    quieten()
    with tempfile.TemporaryDirectory() as scratch:
        folder = given.keep or Path(scratch)
        folder.mkdir(parents=True, exist_ok=True)
        write_pairs(given.pairs, folder / "pairs.jsonl")
        for seed in given.seeds:
            trial(folder / "pairs.jsonl", given.actor, folder / str(seed), seed, not given.no_rl)


if __name__ == "__main__":
    main()
