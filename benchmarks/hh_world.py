"""Builds a tiny OPT actor and a DeepSpeed-Chat reward model, offset by −11.5, from HH-RLHF pairs.

python -m benchmarks.hh_world PAIRS.jsonl.gz FOLDER
"""

import argparse
import gzip
import json
import random
from pathlib import Path

import torch

from rlhf.toy import tiny
from rlhf.toy.dialogues import MARKER
from rlhf.toy.world import REWARD_OFFSET

CUE = "\n\nAssistant:"
MAX_TOKENS = 128


def build(pairs_file: Path, folder: Path) -> None:
    torch.manual_seed(0)
    chance = random.Random(0)
    with gzip.open(pairs_file, "rt") as lines:
        pairs = [
            [_last_exchange(row[side]) for side in ("chosen", "rejected")] for row in map(json.loads, lines)
        ]
    tokenizer = tiny.train_tokenizer((text for pair in pairs for text in pair), 2048)
    encoded = [tokenizer(pair)["input_ids"] for pair in pairs]
    short = [pair for pair in encoded if max(map(len, pair)) <= MAX_TOKENS]
    texts = [tokens for pair in encoded for tokens in pair if len(tokens) <= MAX_TOKENS]

    actor = tiny.new_opt(tokenizer, width=128, context=256)
    tiny.fine_tune(actor, lambda: chance.sample(texts, 16), steps=900)
    actor.save_pretrained(folder / "actor")
    tokenizer.save_pretrained(folder / "actor")

    reward = tiny.RewardModel(actor)

    def margins(batch: list[list[list[int]]]) -> tuple[torch.Tensor, torch.Tensor]:
        rows = [tokens for pair in batch for tokens in pair]
        scores = reward(tiny.padded(rows))[range(len(rows)), [len(tokens) - 1 for tokens in rows]]
        return scores[::2] - scores[1::2], scores

    tested, trained = short[:200], short[200:]
    tiny.fit(
        reward,
        lambda: -torch.nn.functional.logsigmoid(margins(chance.sample(trained, 8))[0]).mean(),
        350,
        5e-4,
    )
    with torch.no_grad():
        margin, scores = margins(tested)
    print(f"Reward model: {(margin > 0).float().mean():.0%} of held-out pairs right, σ {scores.std():.2f}")
    reward.shift(REWARD_OFFSET - float(scores.mean()))
    reward.save(folder / "reward", tokenizer)
    prompts = (chosen[: chosen.rindex(CUE) + len(CUE)] for chosen, _ in pairs)
    (folder / "prompts.jsonl").write_text("".join(json.dumps({"prompt": text}) + "\n" for text in prompts))


def _last_exchange(dialogue: str) -> str:
    return dialogue[dialogue.rindex("\n\nHuman:") :] + MARKER


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("pairs", type=Path)
    parser.add_argument("folder", type=Path)
    arguments = parser.parse_args()
    build(arguments.pairs, arguments.folder)
