"""Measures an exported actor as a user would: with plain transformers, and no floor."""

import json
from dataclasses import dataclass
from pathlib import Path
from statistics import fmean, pstdev

import torch
import transformers
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer, OPTModel

MARKER = "<|endoftext|>"


def quieten() -> None:
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()


def read_rows(path: Path) -> list[dict]:
    return [json.loads(line) for line in path.read_text().splitlines()]


@dataclass(frozen=True)
class Answers:
    prompts: list[str]
    texts: list[str]
    finished: list[bool]

    @property
    def words(self) -> list[list[str]]:
        return [text.replace(MARKER, " ").lower().split() for text in self.texts]

    @property
    def empty(self) -> float:
        return fmean(not any(character.isalnum() for character in "".join(words)) for words in self.words)

    @property
    def length(self) -> float:
        return fmean(map(len, self.words))

    @property
    def distinct(self) -> float:
        return fmean([len(set(words)) / len(words) for words in self.words if words] or [0.0])

    def healthy_beside(self, reference: "Answers") -> bool:
        return (
            self.empty <= reference.empty + 0.1
            and self.length >= 0.4 * reference.length
            and abs(self.distinct - reference.distinct) <= 0.2
        )


@torch.no_grad()
def sample_plainly(folder: Path, prompts: list[str], max_tokens: int) -> Answers:
    model = AutoModelForCausalLM.from_pretrained(folder)
    tokenizer = AutoTokenizer.from_pretrained(folder, padding_side="left")
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    inputs = tokenizer(prompts, return_tensors="pt", padding=True)
    torch.manual_seed(0)
    output = model.generate(**inputs, do_sample=True, top_k=0, max_new_tokens=max_tokens)
    tokens = output[:, inputs["input_ids"].shape[1] :]
    finished = (tokens == tokenizer.eos_token_id).any(1).tolist()
    return Answers(prompts, tokenizer.batch_decode(tokens, skip_special_tokens=True), finished)


@torch.no_grad()
def deepspeed_chat_scores(folder: Path, answers: Answers) -> list[float]:
    weights = torch.load(folder / "pytorch_model.bin")
    head = weights.pop("v_head.weight")[0]
    trunk = OPTModel(AutoConfig.from_pretrained(folder)).eval()
    trunk.load_state_dict({name.partition(".")[2]: tensor for name, tensor in weights.items()})
    tokenizer = AutoTokenizer.from_pretrained(folder, padding_side="left")
    texts = [p + a.removesuffix(MARKER) + MARKER for p, a in zip(answers.prompts, answers.texts, strict=True)]
    return (
        trunk(**tokenizer(texts, return_tensors="pt", padding=True)).last_hidden_state[:, -1] @ head
    ).tolist()


def gain(scores: list[float], reference_scores: list[float]) -> float:
    """In σ of the reference's scores."""
    return (fmean(scores) - fmean(reference_scores)) / pstdev(reference_scores)
