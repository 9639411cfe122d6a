"""The runs in stored/, and how they were made. They are never to be made again by a later version.

    PYTHONPATH=CHECKOUT_OF_a402854 python tests/release/stored_runs.py

A checkpoint records where its models were, under a checksum. So these runs name theirs by hub id, from an
offline cache, and hold no machine's paths. The one change to what the release wrote is that `output_dir` and
`data.path` in config.yaml are made relative. report.html, which is large, is left out.
"""

import itertools
import json
import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import torch
import yaml
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import (
    LlamaConfig,
    LlamaForCausalLM,
    LlamaForSequenceClassification,
    PreTrainedTokenizerFast,
)

import rlhf

CHECKOUT = Path(rlhf.__file__).parent.parent
STORED = Path(__file__).parent / "stored"
STORED_STEPS, RESUMED_STEPS = 8, 12

_WORDS = ["red", "green", "blue", "cat", "dog", "bird", "runs", "sits", "sings", "here", "there", "now"]
_COMMON = {
    "seed": 1,
    "reward": {"model": "stored/reward"},
    "data": {"path": "prompts.txt", "max_prompt_tokens": 8},
    "generation": {"max_answer_tokens": 10, "min_answer_tokens": 2},
    "train": {"steps": STORED_STEPS, "batch_size": 4, "warmup_steps": 2},
    "guards": {"probe_answers": 16},
    "checkpoint": {"every": 4, "keep": 1},
    "eval": {"every": 4, "answers": 8},
    "log": {"samples": 2},
}
RUNS = {
    # The rate is so high that the guards step in, which leaves state of theirs to resume.
    "full": {"actor": {"model": "stored/actor", "learning_rate": 0.5, "ema": True}, "kl": {"target": 1}},
    "lora": {
        "actor": {"model": "stored/actor", "learning_rate": 0.01, "lora_rank": 1, "lora_modules": "v_proj"},
        "critic": {"lora_rank": 1, "lora_modules": "v_proj"},
    },
}


def unpack(folder):
    """Copies stored/ to `folder`, with the models laid out as a hub cache."""
    shutil.copytree(STORED, folder, dirs_exist_ok=True)
    revision = "0" * 40
    for name in ("actor", "reward"):
        repository = folder / "hub" / f"models--stored--{name}"
        shutil.copytree(STORED / "models" / name, repository / "snapshots" / revision)
        (repository / "refs").mkdir()
        (repository / "refs" / "main").write_text(revision)
    return folder


def python(folder, *arguments):
    environment = {
        "PYTHONPATH": str(CHECKOUT),
        "HF_HUB_CACHE": str(folder / "hub"),
        "HF_HUB_OFFLINE": "1",
        "OMP_NUM_THREADS": "1",
        "TYPER_USE_RICH": "0",
    }
    command = [sys.executable, *map(str, arguments)]
    return subprocess.run(command, cwd=folder, env=os.environ | environment, capture_output=True, text=True)


def command(folder, *arguments):
    done = python(folder, "-m", "rlhf", *arguments)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def evaluate(folder, run):
    return json.loads(command(folder, "eval", run, "--answers", 16, "--json"))


def resume(folder, run):
    command(folder, "train", f"{run}/config.yaml", f"train.steps={RESUMED_STEPS}", "--resume")


def rows(folder, log):
    return [json.loads(line) for line in (folder / f"{log}.jsonl").read_text().splitlines()]


def _write_models_and_prompts():
    vocabulary = {word: index for index, word in enumerate(["<unk>", "</s>", *_WORDS])}
    words = Tokenizer(models.WordLevel(vocabulary, "<unk>"))
    words.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=words, unk_token="<unk>", eos_token="</s>")
    shape = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2}
    tokens = {"vocab_size": len(vocabulary), "bos_token_id": None, "eos_token_id": 1, "pad_token_id": 0}
    torch.manual_seed(0)
    for name, kind in (("actor", LlamaForCausalLM), ("reward", LlamaForSequenceClassification)):
        config = LlamaConfig(**shape, **tokens, num_labels=1, initializer_range=0.2)
        kind(config).save_pretrained(STORED / "models" / name)
        tokenizer.save_pretrained(STORED / "models" / name)
    prompts = itertools.product(_WORDS[:3], _WORDS[3:6], _WORDS[6:9])
    (STORED / "prompts.txt").write_text("".join(" ".join(prompt) + "\n" for prompt in prompts))


def _store(folder, run):
    (folder / "new.yaml").write_text(yaml.safe_dump(_COMMON | RUNS[run] | {"output_dir": run}))
    command(folder, "train", "new.yaml")
    shutil.copytree(folder / run, STORED / run, ignore=shutil.ignore_patterns("report.html", ".lock"))
    config = STORED / run / "config.yaml"
    config.write_text(config.read_text().replace(f"{folder}/", ""))

    expected = STORED / "expected" / run
    expected.mkdir(parents=True)
    (expected / "eval.json").write_text(json.dumps(evaluate(folder, run)) + "\n")
    resume(folder, run)
    for log in ("metrics", "samples", "events"):
        later = (row for row in rows(folder / run, log) if row["step"] > STORED_STEPS)
        (expected / f"{log}.jsonl").write_text("".join(json.dumps(row) + "\n" for row in later))
    for weights in (folder / run).glob("actor*/model.safetensors"):
        shutil.copy(weights, expected / f"{weights.parent.name}.safetensors")


if __name__ == "__main__":
    STORED.mkdir()
    _write_models_and_prompts()
    with tempfile.TemporaryDirectory() as scratch:
        unpacked = unpack(Path(scratch).resolve())
        for name in RUNS:
            _store(unpacked, name)
