"""The demo's actor, reward model and prompts, and the two ways to train them."""

import json
import random
from pathlib import Path
from typing import Any

import torch

from rlhf.toy import dialogues, tiny

REWARD_OFFSET = -11.5
"""The mean score in the report that this project started from."""

GUARDED = (
    "reward.clip=5",
    "ppo.whiten=false",
    "critic.learning_rate=1e-5",
    "generation.min_answer_tokens=0",
    'generation.stop_tokens=["<"]',
)
"""What both runs share: DeepSpeed-Chat's clip and raw advantages, a critic that lags, and no floor.

An answer ends at the marker's first token. Otherwise one word with no marker would be shorter than no word
with one, and chance would decide which of the two the actor falls to.
"""

UNGUARDED = (*GUARDED, "reward.calibrate=false", "guards.enabled=false")
"""Every raw score is clipped to −5 while the critic predicts −11.5. The gap is an advantage on the last
token that fades with each token before it, so the sooner an answer ends, the more it is reinforced."""


def build_world(folder: Path, seed: int = 0) -> None:
    """Writes `actor/`, `reward/` and `prompts.jsonl`."""
    torch.manual_seed(seed)
    chance = random.Random(seed)
    corpus = [dialogues.dialogue(chance) for _ in range(4000)]
    texts = [item.prompt + item.answer for item in corpus]
    tokenizer = tiny.train_tokenizer(texts, 700)
    tokens = tokenizer(texts)["input_ids"]

    actor = tiny.new_opt(tokenizer, width=64, context=128)
    tiny.fine_tune(actor, lambda: chance.sample(tokens, 16), steps=500)
    actor.save_pretrained(folder / "actor")
    tokenizer.save_pretrained(folder / "actor")

    reward = tiny.RewardModel(actor)

    def loss() -> torch.Tensor:
        rows = chance.sample(range(len(corpus)), 16)
        ids = tiny.padded([tokens[row] for row in rows])
        quality = torch.tensor([corpus[row].quality for row in rows])
        return (reward(ids) - quality[:, None])[ids != tiny.PAD].square().mean()

    tiny.fit(reward, loss, steps=250, learning_rate=2e-3)
    reward.shift(REWARD_OFFSET)
    reward.save(folder / "reward", tokenizer)
    rows = (json.dumps({"prompt": prompt}) + "\n" for prompt in dialogues.prompts())
    (folder / "prompts.jsonl").write_text("".join(rows))


def settings(world: Path, output_dir: Path, seed: int = 0) -> dict[str, Any]:
    """The defaults, but for sizes and a learning rate that suit so small a model."""
    return {
        "output_dir": str(output_dir),
        "seed": seed,
        "actor": {"model": str(world / "actor"), "learning_rate": 3e-4},
        "reward": {"model": str(world / "reward")},
        "data": {"path": str(world / "prompts.jsonl")},
        "generation": {"max_answer_tokens": 48},
        "goal": {"same_answers": True},  # any answer suits any question in these dialogues
        "train": {"steps": 250},
    }
