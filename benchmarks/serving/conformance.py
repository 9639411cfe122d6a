"""Sends the real server and the stand-in the same requests, and compares all that the trainer reads.

Start the real one on SmolLM2-135M-Instruct in float32, with the flags that docs/vllm.md gives for LoRA.
"""

import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import torch
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM, AutoTokenizer

from benchmarks.race.tasks import SMOL
from benchmarks.serving.learning import settings
from benchmarks.serving.running import stand_in
from rlhf.config import with_overrides
from rlhf.serving import completions
from rlhf.serving.client import Client, ServerFault
from rlhf.serving.needs import Needs


def measure(folder: Path, overrides: list[str]) -> None:
    (address,) = with_overrides(settings(folder), overrides).generation.urls
    _write_weights(folder)
    with stand_in(SMOL, folder) as (_, ours):
        replies = zip(_replies(Client(address, 600), folder), _replies(ours, folder), strict=True)
        agreed = [_report(name, real, own) for (name, real), (_, own) in replies]
    sys.exit(0 if all(agreed) else 3)


def _report(name: str, real: Any, own: Any) -> bool:
    is_numeric = isinstance(real, list) and isinstance(real[0], float) and len(real) == len(own)
    gap = float(np.abs(np.subtract(real, own)).max()) if is_numeric else None
    agrees = real == own if gap is None else gap < 1e-2
    shown = f"within {gap:.1e}" if is_numeric else str(real) if agrees else f"{real}, but the stand-in {own}"
    print("ok    " if agrees else "FAILED", f"{name}: {shown}", flush=True)
    return agrees


def _write_weights(folder: Path) -> None:
    torch.manual_seed(0)
    model = get_peft_model(AutoModelForCausalLM.from_pretrained(SMOL, dtype=torch.float32), LoraConfig(r=4))
    for name, weight in model.named_parameters():
        if "lora_B" in name:
            weight.data.normal_(std=0.05)
    model.save_pretrained(folder / "adapter")
    model.merge_and_unload().save_pretrained(folder / "whole")
    AutoModelForCausalLM.from_pretrained(SMOL).save_pretrained(folder / "start")


def _replies(client: Client, folder: Path) -> Iterator[tuple[str, Any]]:
    tokenizer = AutoTokenizer.from_pretrained(SMOL)
    prompt, (comma,) = tokenizer.encode("One, two, three"), tokenizer.encode(",")
    usual = {
        "model": SMOL,
        "prompt": prompt,
        "n": 1,
        "seed": 0,
        "temperature": 0,
        "max_tokens": 6,
        "min_tokens": 0,
    }
    usual |= {"logprobs": 0, "return_token_ids": True, "ignore_eos": True, "stop": [], "stop_token_ids": [2]}

    def choices(**changes: Any) -> list[dict[str, Any]]:
        return client.post("/v1/completions", **usual | changes).json()["choices"]

    def status(path: str, **body: Any) -> str:
        try:
            return str(client.post(path, **body).status_code)
        except ServerFault as fault:
            return str(fault).partition("HTTP ")[2][:3]

    yield "settings", Needs(SMOL, 64, 16, False, False).check(client, tokenizer)["dtype"]
    for name, changes in {
        "greedy": {},
        "an end token": {"stop_token_ids": [comma]},
        "the floor": {"stop_token_ids": [comma], "min_tokens": 3},
        "a stop string": {"stop": [" fo"]},
        "a stop string under the floor": {"stop": [" fo"], "min_tokens": 4},
        "a low temperature": {"temperature": 0.1},
    }.items():
        (choice,) = choices(**changes)
        yield name, [choice[key] for key in ("prompt_token_ids", "token_ids", "finish_reason")]
        yield f"{name}, log-probabilities", choice["logprobs"]["token_logprobs"]
    second, alone = choices(temperature=2, n=2, seed=7)[1], choices(temperature=2, seed=8)[0]
    yield "answer i has the seed plus i", second["token_ids"] == alone["token_ids"]
    yield "too long", status("/v1/completions", **usual | {"max_tokens": 600})
    yield "reading", (before := completions.read(client, SMOL, prompt))
    yield "reading again gives the same bits", completions.read(client, SMOL, prompt) == before
    adapter = {"lora_name": "trial", "lora_path": str(folder / "adapter")}
    yield "loading an adapter, twice", [status("/v1/load_lora_adapter", **adapter) for _ in range(2)]
    yield "reading with it", completions.read(client, "trial", prompt)
    yield "unloading it", status("/v1/unload_lora_adapter", lora_name="trial")
    yield "asking for it then", status("/v1/completions", **usual | {"model": "trial"})
    for name in ("whole", "start"):
        client.post("/collective_rpc", method="reload_weights", kwargs={"weights_path": str(folder / name)})
        yield "resetting the prefix cache", client.post("/reset_prefix_cache").json()
        yield f"reading with the weights of {name}/", completions.read(client, SMOL, prompt)
