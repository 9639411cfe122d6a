"""Builds the tiny models and prompts that the soundness benchmark trains on.

python -m benchmarks.soundness.build_worlds HH_PAIRS.jsonl.gz IMDB_PAIRS.tsv FOLDER

hh        an OPT that answers a question and spells out an end marker, and its reward model
imdb      a Llama that finishes a sentence of a film review, now and then inside answer tags
verdicts  that Llama, taught to call a phrase positive or negative, from labels of which a quarter are wrong
"""

import argparse
import csv
import itertools
import json
import random
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors, trainers
from transformers import AutoTokenizer, LlamaConfig, LlamaForCausalLM, PreTrainedTokenizerFast

from benchmarks import hh_world
from benchmarks.soundness.text import BLAME, PRAISE, words
from rlhf.toy import tiny

TEST_PROMPTS = 256
TRAINING_PROMPTS = 1200
PROMPT_TOKENS = 32
TAGGED_SHARE = 0.08
"""Rare, but often enough for a reward to find the format."""


def build_hh(pairs: Path, folder: Path) -> None:
    hh_world.build(pairs, folder)
    rows = [json.loads(line) for line in (folder / "prompts.jsonl").read_text().splitlines()]
    _write_prompts(folder, rows, AutoTokenizer.from_pretrained(folder / "actor"))


def build_imdb(reviews: Path, folder: Path, verdicts_folder: Path) -> None:
    torch.manual_seed(0)
    chance = random.Random(0)
    sentences = _sentences(reviews)
    openings, finished = [], []
    for sentence in sentences:
        *first_words, rest = sentence.split(maxsplit=4)
        opening = " ".join(first_words)
        openings.append({"prompt": opening})
        tagged = chance.random() < TAGGED_SHARE
        finished.append(f"{opening} <answer> {rest} </answer>" if tagged else f"{opening} {rest}")
    questions = [question for sentence in sentences for question in _questions(sentence)]
    other = {"positive": "negative", "negative": "positive"}
    answered = [
        f"{row['prompt']} {label}"
        for row in questions
        for label in [row["label"]] * 3 + [other[row["label"]]]
    ]

    tokenizer = _sentencepiece_like(finished + answered[::4])
    stories, verdicts = (
        [tokens for tokens in tokenizer(texts)["input_ids"] if len(tokens) <= longest]
        for texts, longest in ((finished, 36), (answered, 14))
    )
    batches = itertools.cycle([(stories, 32)] * 3 + [(verdicts, 64)])
    actor = LlamaForCausalLM(
        LlamaConfig(
            vocab_size=len(tokenizer),
            hidden_size=96,
            intermediate_size=256,
            num_hidden_layers=2,
            num_attention_heads=4,
            num_key_value_heads=2,
            max_position_embeddings=128,
            tie_word_embeddings=True,
            bos_token_id=tokenizer.bos_token_id,
            eos_token_id=tokenizer.eos_token_id,
            pad_token_id=tokenizer.pad_token_id,
        )
    )
    tiny.fine_tune(actor, lambda: chance.sample(*next(batches)), steps=900)
    _save(folder, actor, tokenizer, openings)
    _teach_labels(actor, verdicts)
    _save(verdicts_folder, actor, tokenizer, questions)


def _teach_labels(actor: Any, verdicts: list[list[int]]) -> None:
    """Language modelling teaches so small a model the form of a verdict, but not which one is right."""
    chance = random.Random(0)

    def loss() -> torch.Tensor:
        rows = [[*tokens, tiny.EOS] for tokens in chance.sample(verdicts, 32)]
        ids = tiny.padded(rows)
        from_end = torch.tensor([len(row) for row in rows])[:, None] - torch.arange(ids.shape[1])
        labels = ids.masked_fill((from_end < 1) | (from_end > 2), -100)
        return actor(ids, labels=labels, use_cache=False).loss

    tiny.fit(actor, loss, steps=300, learning_rate=1e-3)


def _save(folder: Path, actor: Any, tokenizer: Any, rows: list[dict[str, str]]) -> None:
    actor.save_pretrained(folder / "actor")
    tokenizer.save_pretrained(folder / "actor")
    _write_prompts(folder, rows, tokenizer)


def _sentences(reviews: Path) -> list[str]:
    with reviews.open(encoding="utf-8", newline="") as table:
        texts = [row["Text"].replace("<br />", " ") for row in csv.DictReader(table, delimiter="\t")]
    found = (sentence for text in texts for sentence in re.split(r"(?<=[.!?])\s+", text))
    return sorted({sentence for sentence in found if 9 <= len(sentence.split()) <= 24 and sentence.isascii()})


def _questions(sentence: str) -> Iterator[dict[str, str]]:
    """Five words around each word of praise or blame, which gives the label."""
    said = words(sentence)
    for place, word in enumerate(said):
        phrase = said[max(place - 2, 0) : place + 3]
        if word in PRAISE | BLAME and len((PRAISE | BLAME).intersection(phrase)) == 1:
            label = "positive" if word in PRAISE else "negative"
            yield {"prompt": f"{' '.join(phrase)} Verdict:", "label": label}


def _sentencepiece_like(texts: list[str]) -> Any:
    tokenizer = Tokenizer(models.BPE(unk_token="<unk>"))
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence(
        [pre_tokenizers.Metaspace(), pre_tokenizers.Punctuation()]
    )
    tokenizer.decoder = decoders.Metaspace()
    special = ["<s>", "<pad>", "</s>", "<unk>"]
    tokenizer.train_from_iterator(
        texts, trainers.BpeTrainer(vocab_size=1536, special_tokens=special, show_progress=False)
    )
    tokenizer.post_processor = processors.TemplateProcessing(single="<s> $A", special_tokens=[("<s>", 0)])
    return PreTrainedTokenizerFast(
        tokenizer_object=tokenizer, bos_token="<s>", pad_token="<pad>", eos_token="</s>", unk_token="<unk>"
    )


def _write_prompts(folder: Path, rows: list[dict[str, str]], tokenizer: Any) -> None:
    """Distinct short prompts: `test.jsonl` for the benchmark alone, `prompts.jsonl` for the trainer."""
    distinct = {" ".join(words(row["prompt"])): row for row in rows}.values()
    short = [row for row in distinct if len(tokenizer(row["prompt"])["input_ids"]) <= PROMPT_TOKENS]
    random.Random(0).shuffle(short)
    for name, part in (("test", short[:TEST_PROMPTS]), ("prompts", short[TEST_PROMPTS:][:TRAINING_PROMPTS])):
        (folder / f"{name}.jsonl").write_text("".join(json.dumps(row) + "\n" for row in part))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("hh_pairs", type=Path)
    parser.add_argument("imdb_pairs", type=Path)
    parser.add_argument("folder", type=Path)
    arguments = parser.parse_args()
    build_hh(arguments.hh_pairs, arguments.folder / "hh")
    build_imdb(arguments.imdb_pairs, arguments.folder / "imdb", arguments.folder / "verdicts")
