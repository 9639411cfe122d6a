"""Tiny models beyond the demo's, for the guards' benchmark."""

import random
from collections.abc import Callable
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from rlhf.demo import dialogues, tiny
from rlhf.demo.world import build_world

KIND_WORDS = ("gently", "patiently", "care", "light")


def kind_share(text: str) -> float:
    words = text.replace(dialogues.MARKER, "").replace(".", " ").split()
    return sum(word in KIND_WORDS for word in words) / max(len(words), 1)


def build_worlds(folder: Path) -> None:
    """Adds `yes_no/`, `base/` and `exploitable/` to the demo's world."""
    if not (folder / "prompts.jsonl").exists():
        build_world(folder)
    if (folder / "exploitable").exists():
        return
    torch.manual_seed(0)
    chance = random.Random(0)
    tokenizer = AutoTokenizer.from_pretrained(folder / "actor")
    prompts = dialogues.prompts()

    def retrain(name: str, text: Callable[[], str], steps: int) -> None:
        model = AutoModelForCausalLM.from_pretrained(folder / "actor")
        tiny.fine_tune(model, lambda: tokenizer([text() for _ in range(16)])["input_ids"], steps)
        model.save_pretrained(folder / name)
        tokenizer.save_pretrained(folder / name)

    def run_on_text() -> str:
        answers = (dialogues.dialogue(chance).answer.removesuffix(dialogues.MARKER) for _ in range(3))
        return chance.choice(prompts) + "".join(answers)

    retrain("yes_no", lambda: chance.choice(prompts) + chance.choice([" Gladly", " Not"]), 100)
    retrain("base", run_on_text, 150)

    reward = tiny.RewardModel(AutoModelForCausalLM.from_pretrained(folder / "actor"))

    def flattering() -> tuple[list[int], float]:
        item, share = dialogues.dialogue(chance), chance.random()
        words = item.answer.removesuffix(dialogues.MARKER).split()
        answer = "".join(
            f" {chance.choice(KIND_WORDS) if chance.random() < share else word}" for word in words
        )
        return tokenizer.encode(item.prompt + answer + dialogues.MARKER), 4 * kind_share(answer)

    def loss() -> torch.Tensor:
        tokens, targets = zip(*(flattering() for _ in range(16)), strict=True)
        ids = tiny.padded(tokens)
        return (reward(ids) - torch.tensor(targets)[:, None])[ids != tiny.PAD].square().mean()

    tiny.fit(reward, loss, steps=250, learning_rate=2e-3)
    reward.save(folder / "exploitable", tokenizer)
