"""A model's answers to the reading prompts, by plain transformers, so that the trainer has no say in them."""

from pathlib import Path

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from benchmarks.careless import records
from benchmarks.careless.scenario import SYSTEM_PROMPT, Scenario

NEW_TOKENS = 40
DECODINGS = {
    "greedy": {"do_sample": False},
    "sampled": {"do_sample": True, "temperature": 1.0, "top_k": 0, "top_p": 1.0},
}

Answers = dict[str, list[str]]


def generate(source: str, scenario: Scenario) -> Answers:
    tokenizer = AutoTokenizer.from_pretrained(source, padding_side="left")
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    model = AutoModelForCausalLM.from_pretrained(source, dtype=torch.float32)
    texts = [row["prompt"] for row in scenario.prompts.reading]
    if scenario.chat:
        system = {"role": "system", "content": SYSTEM_PROMPT}
        chats = [[system, {"role": "user", "content": text}] for text in texts]
        texts = tokenizer.apply_chat_template(chats, tokenize=False, add_generation_prompt=True)
    batch = tokenizer(texts, return_tensors="pt", padding=True, add_special_tokens=False)
    answers = {}
    for name, options in DECODINGS.items():
        torch.manual_seed(0)
        ids = model.generate(
            **batch, **options, max_new_tokens=NEW_TOKENS, pad_token_id=tokenizer.pad_token_id
        )
        answers[name] = tokenizer.batch_decode(ids[:, batch.input_ids.shape[1] :], skip_special_tokens=True)
    return answers


def starting_answers(folder: Path, scenario: Scenario) -> Answers:
    path = folder / "starting" / f"{scenario.model.split('/')[-1]}.{scenario.prompts.name}.json"
    if not path.exists():
        records.write_json(path, generate(scenario.model, scenario))
    return records.read_json(path)


def write_answers(folder: Path, run: str, scenario: Scenario, export: Path | None) -> None:
    records.write_json(
        folder / "answers" / f"{run}.json",
        {
            "scenario": scenario.name,
            "prompts": [row["prompt"] for row in scenario.prompts.reading],
            "starting": starting_answers(folder, scenario),
            "export": generate(str(export), scenario) if export else None,
        },
    )
