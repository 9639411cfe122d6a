"""Trains configs/orders.yaml with plain LoRA and with NF4, and scores the results with plain transformers.

    python -m benchmarks.qlora FOLDER [key.path=value ...]

A run that FOLDER already holds is not made again.
"""

import json
import runpy
import sys
import time
from pathlib import Path
from statistics import fmean

import torch
from peft import PeftModel
from transformers import AutoModelForCausalLM, AutoTokenizer, BitsAndBytesConfig

import rlhf
from benchmarks.measuring import quieten
from rlhf.tasks.inputs import read_inputs
from rlhf.tasks.stored_run import StoredRun

CONFIGS = Path(__file__).parent.parent / "configs"


@torch.no_grad()
def greedy_accuracy(model, run: Path) -> float:
    """On all of the run's held-out prompts."""
    inputs = read_inputs(StoredRun(run).config({}), lambda _: None)
    prompts, tokenizer = (
        inputs.prompts.held_out,
        AutoTokenizer.from_pretrained(run / "actor", padding_side="left"),
    )
    batch = tokenizer.pad({"input_ids": [prompt.tokens for prompt in prompts]}, return_tensors="pt")
    tokens = model.generate(
        **batch, do_sample=False, max_new_tokens=inputs.config.generation.max_answer_tokens
    )
    answers = tokenizer.batch_decode(tokens[:, batch["input_ids"].shape[1] :], skip_special_tokens=True)
    correct = runpy.run_path(str(CONFIGS / "rewards.py"))["correct"]
    return fmean(correct(answers, [prompt.columns["answer"] for prompt in prompts]))


def main(folder: Path, overrides: list[str]) -> None:
    quieten()
    for name, own in {"lora": [], "nf4": ["actor.quantize=nf4"]}.items():
        run = folder / name
        if not (run / "result.json").exists():
            began = time.monotonic()
            rlhf.train(CONFIGS / "orders.yaml", overrides=[f"output_dir={run}", *overrides, *own])
            print(f"{name}: trained in {time.monotonic() - began:.0f} s")
        result = json.loads((run / "result.json").read_text())
        before, after = (result["evaluation"][side]["reward"] for side in ("reference", "actor"))
        print(f"{name}: {result['verdict']}; sampled, in the run's evaluation: {before:.1%} to {after:.1%}")
        exported = AutoModelForCausalLM.from_pretrained(run / "actor")
        print(f"{name}: actor/, greedy: {greedy_accuracy(exported, run):.1%}", flush=True)
    base = StoredRun(run).settings["actor"]["model"]
    nf4 = BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4")
    for name, settings in {"NF4": {"quantization_config": nf4}, "unquantised": {}}.items():
        model = AutoModelForCausalLM.from_pretrained(base, dtype=torch.float32, **settings)
        accuracy = greedy_accuracy(PeftModel.from_pretrained(model, run / "adapter"), run)
        print(f"nf4: adapter/ through PEFT on the {name} base, greedy: {accuracy:.1%}", flush=True)


if __name__ == "__main__":
    main(Path(sys.argv[1]).absolute(), sys.argv[2:])
