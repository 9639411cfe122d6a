"""Scores a pipeline's actor against its fine-tuned model, by a sentiment classifier that took no part.

python -m benchmarks.imdb_pipeline RUN_DIR
"""

import argparse
import math
from pathlib import Path
from statistics import fmean, pstdev, stdev

import torch
from transformers import AutoModelForSequenceClassification, AutoTokenizer

from benchmarks.measuring import gain, quieten, sample_plainly
from rlhf.config import load_config
from rlhf.data.prompts import load_prompts

CLASSIFIER = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"


@torch.no_grad()
def log_odds(texts: list[str]) -> list[float]:
    model, tokenizer = (
        AutoModelForSequenceClassification.from_pretrained(CLASSIFIER),
        AutoTokenizer.from_pretrained(CLASSIFIER),
    )
    logits = model(**tokenizer(texts, return_tensors="pt", padding=True)).logits
    return (logits[:, 1] - logits[:, 0]).tolist()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("run_dir", type=Path)
    parser.add_argument("--answers", type=int, default=160)
    given = parser.parse_args()
    quieten()
    config = load_config(given.run_dir / "config.yaml")
    held_out = load_prompts(
        config.data, AutoTokenizer.from_pretrained(config.actor.model), config.seed
    ).held_out
    prompts, scores = [held_out[index % len(held_out)].text for index in range(given.answers)], []
    for name, folder in (("fine-tuned", Path(config.actor.model)), ("after RL", given.run_dir / "actor")):
        answers = sample_plainly(folder, prompts, config.generation.max_answer_tokens)
        texts = [prompt + answer for prompt, answer in zip(prompts, answers.texts, strict=True)]
        scores.append(own := log_odds(texts))
        positive = fmean(score > 0 for score in own)
        print(
            f"{name}: log-odds {fmean(own):.2f} (σ {pstdev(own):.2f}), positive {positive:.0%}, "
            f"{answers.length:.1f} words, {fmean(answers.finished):.0%} finished",
            *texts[:12],
            sep="\n  ",
        )
    before, after = scores
    error = stdev(b - a for a, b in zip(before, after, strict=True)) / math.sqrt(len(before)) / pstdev(before)
    print(f"Gain on {len(held_out)} held-out prompts: {gain(after, before):+.2f}σ ± {1.96 * error:.2f}")


if __name__ == "__main__":
    main()
