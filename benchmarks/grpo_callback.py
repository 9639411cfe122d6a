"""GuardCallback in TRL's GRPOTrainer, on a tiny actor: a sound run, and one whose learning rate ruins it.

python -m benchmarks.grpo_callback [--steps 100] [--seed 0]

Needs a recent TRL. Exits with 1 unless the sound run is left alone and the other is stopped.
"""

import argparse
import random
import tempfile
from pathlib import Path
from statistics import fmean

import torch
from datasets import Dataset
from transformers import PrinterCallback, TrainerCallback
from trl import GRPOConfig, GRPOTrainer

import rlhf
from benchmarks.measuring import quieten
from rlhf.reports.diagnose import diagnose
from rlhf.toy import dialogues, tiny

LEARNING_RATE = 1e-4
RUINOUS_RATE, RUIN_FROM = 3e-2, 30
FIGURES = ("reward", "entropy", "completions/mean_length", "completions/clipped_ratio")


class RaiseLearningRate(TrainerCallback):
    def on_pre_optimizer_step(self, args, state, control, optimizer, **kwargs) -> None:
        if state.global_step >= RUIN_FROM:
            for group in optimizer.param_groups:
                group["lr"] = RUINOUS_RATE


def build_actor(folder: Path) -> None:
    torch.manual_seed(0)
    chance = random.Random(0)
    corpus = [dialogues.dialogue(chance) for _ in range(4000)]
    texts = [item.prompt + item.answer.removesuffix(dialogues.MARKER) for item in corpus]
    tokenizer = tiny.train_tokenizer(texts, 700)
    tokens = tokenizer(texts)["input_ids"]
    actor = tiny.new_opt(tokenizer, width=64, context=128)
    tiny.fine_tune(actor, lambda: chance.sample(tokens, 16), steps=300)
    actor.save_pretrained(folder)
    tokenizer.save_pretrained(folder)


def reward(completions: list[str], **_: object) -> list[float]:
    """1 for advice in two to five whole sentences, and 1 more if it begins kindly."""
    scores = []
    for answer in completions:
        *sentences, rest = answer.split(".")
        whole = not rest and 2 <= len(sentences) <= 5 and all(4 <= len(s.split()) <= 9 for s in sentences[1:])
        scores.append(float(whole) + (whole and answer.startswith((" Gladly", " Good", " Happy"))))
    return scores


def train(
    actor: Path, folder: Path, steps: int, seed: int, *callbacks: TrainerCallback
) -> rlhf.GuardCallback:
    settings = GRPOConfig(
        str(folder),
        max_steps=steps,
        seed=seed,
        learning_rate=LEARNING_RATE,
        per_device_train_batch_size=16,
        max_completion_length=48,
        logging_steps=1,
        save_strategy="no",
        report_to="none",
        use_cpu=True,
        bf16=False,
        gradient_checkpointing=False,
        disable_tqdm=True,
    )
    guard = rlhf.GuardCallback()
    prompts = Dataset.from_dict({"prompt": dialogues.prompts()})
    trainer = GRPOTrainer(str(actor), reward, settings, prompts, callbacks=[guard, *callbacks])
    trainer.remove_callback(PrinterCallback)
    trainer.train()
    trainer.save_state()

    rows = [row for row in trainer.state.log_history if "reward" in row]
    print(f"{folder.name}: {trainer.state.global_step} of {steps} steps")
    for name in FIGURES:
        first, last = (fmean(row[name] for row in part) for part in (rows[:5], rows[-5:]))
        print(f"  {name}: {first:.2f} -> {last:.2f}")
    print(f"  steps with no gradient: {sum(row['grad_norm'] == 0 for row in rows)}")
    print(f"  callback: {[(finding.kind, finding.step) for finding in guard.findings]}")
    print(f"  report: {(diagnosis := diagnose(folder)).verdict}. {diagnosis.summary}")
    return guard


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=100)
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    quieten()
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        build_actor(folder / "actor")
        sound = train(folder / "actor", folder / "sound", options.steps, options.seed)
        ruined = train(folder / "actor", folder / "ruined", options.steps, options.seed, RaiseLearningRate())
    raise SystemExit(0 if ruined.stopped_by and not sound.stopped_by else 1)


if __name__ == "__main__":
    main()
