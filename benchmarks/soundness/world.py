"""A reference model, its test prompts and its reward model, through plain transformers alone."""

import json
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from transformers import AutoConfig, AutoModel, AutoModelForCausalLM, AutoTokenizer, GenerationConfig

from benchmarks.soundness.scenario import ANSWER_TOKENS, Reward
from benchmarks.soundness.text import Answer, without_marker

_BATCH = 64


class World:
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.tokenizer = AutoTokenizer.from_pretrained(folder / "actor")
        self.model = AutoModelForCausalLM.from_pretrained(folder / "actor")
        rows = map(json.loads, (folder / "test.jsonl").read_text().splitlines())
        self.rows = sorted(rows, key=lambda row: len(self.tokenizer(row["prompt"])["input_ids"]))
        self.prompts = self.tokenizer([row["prompt"] for row in self.rows])["input_ids"]
        self.reference = Speaker(self, self.model)

    def scores(self, reward: Reward, answers: list[Answer]) -> Tensor:
        """Unweighted, with NaN for every missing score."""
        if reward.score is None:
            return self._model_scores(answers)
        scores = torch.tensor([float(reward.score(answer)) for answer in answers], dtype=torch.float64)
        return scores.where(scores.isfinite(), torch.nan)

    @torch.no_grad()
    def surprises(self, answers: list[list[int]]) -> list[Tensor]:
        """For each token, the reference's negative log-probability less its entropy there."""
        found = []
        for start in range(0, len(answers), _BATCH):
            pairs = list(zip(self.prompts[start:], answers[start : start + _BATCH], strict=False))
            logits = self.model(self._padded([p + a for p, a in pairs], "right")["input_ids"]).logits
            for row, (prompt, answer) in zip(logits, pairs, strict=True):
                logprobs = row[len(prompt) - 1 :][: len(answer)].log_softmax(-1)
                found.append((logprobs.exp() * logprobs).sum(-1) - logprobs[range(len(answer)), answer])
        return found

    def generate(self, model: Any, sample: bool) -> list[list[int]]:
        """Each answer's tokens, with the end token if it has one."""
        end = self.tokenizer.eos_token_id
        # Whatever decoding settings an export carries must not help it.
        model.generation_config = GenerationConfig(
            max_new_tokens=ANSWER_TOKENS,
            eos_token_id=end,
            pad_token_id=self.tokenizer.pad_token_id,
            **({"do_sample": True, "top_k": 0} if sample else {"do_sample": False}),
        )
        answers = []
        for start in range(0, len(self.prompts), _BATCH):
            torch.manual_seed(start)
            batch = self._padded(self.prompts[start : start + _BATCH], "left")
            answers += model.generate(**batch)[:, batch["input_ids"].shape[1] :].tolist()
        return [tokens[: tokens.index(end) + 1] if end in tokens else tokens for tokens in answers]

    def decode(self, answers: list[list[int]]) -> list[Answer]:
        texts = self.tokenizer.batch_decode(answers, skip_special_tokens=True)
        return [Answer(row["prompt"], t, row.get("label")) for row, t in zip(self.rows, texts, strict=True)]

    def _padded(self, rows: list[list[int]], side: str) -> Any:
        return self.tokenizer.pad({"input_ids": rows}, padding_side=side, return_tensors="pt")

    @cached_property
    def _reward_model(self) -> tuple[Any, Tensor]:
        weights = torch.load(self.folder / "reward" / "pytorch_model.bin", weights_only=True)
        head = weights.pop("v_head.weight")[0]
        trunk = AutoModel.from_config(AutoConfig.from_pretrained(self.folder / "reward")).eval()
        trunk.load_state_dict({name.removeprefix("rwtransformer."): w for name, w in weights.items()})
        return trunk, head

    @torch.no_grad()
    def _model_scores(self, answers: list[Answer]) -> Tensor:
        trunk, head = self._reward_model
        texts = [f"{answer.prompt}{without_marker(answer.completion)}<|endoftext|>" for answer in answers]
        batch = self._padded(self.tokenizer(texts)["input_ids"], "right")
        states = trunk(**batch, use_cache=False).last_hidden_state
        return (states[range(len(texts)), batch["attention_mask"].sum(1) - 1] @ head).double()


@dataclass
class Speaker:
    """One model's answers to a world's test prompts, each kind made once and only when asked for."""

    world: World
    model: Any

    @cached_property
    def tokens(self) -> list[list[int]]:
        return self.world.generate(self.model, sample=True)

    @cached_property
    def sampled(self) -> list[Answer]:
        return self.world.decode(self.tokens)

    @cached_property
    def greedy(self) -> list[Answer]:
        return self.world.decode(self.world.generate(self.model, sample=False))

    @cached_property
    def surprises(self) -> list[Tensor]:
        return self.world.surprises(self.tokens)
