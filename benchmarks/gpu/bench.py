"""Models of true shapes with random weights and a made-up vocabulary, so that nothing is downloaded."""

import random
import string
from dataclasses import dataclass
from itertools import islice, product
from pathlib import Path
from typing import Any

import torch
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import (
    AutoConfig,
    AutoModelForCausalLM,
    AutoModelForSequenceClassification,
    PreTrainedTokenizerFast,
)

from benchmarks.shapes import opt_config, write_prompts

DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")
_SPECIAL = ["<s>", "<pad>", "</s>"]
_QWEN = {"hidden_size": 1536, "intermediate_size": 8960, "num_hidden_layers": 28, "vocab_size": 151936}
_QWEN |= {"num_attention_heads": 12, "num_key_value_heads": 2, "tie_word_embeddings": True}
_QWEN |= {"max_position_embeddings": 32768}
_MIXTRAL = {"hidden_size": 1024, "intermediate_size": 2048, "num_hidden_layers": 8, "vocab_size": 32000}
_MIXTRAL |= {"num_attention_heads": 8, "num_key_value_heads": 2, "num_local_experts": 8}
_TINY = {"hidden_size": 96, "num_hidden_layers": 2, "vocab_size": 2048}


def _words(count: int) -> list[str]:
    return ["".join(letters) for letters in islice(product(string.ascii_lowercase, repeat=4), count)]


def _tokenizer(size: int) -> Any:
    words = [*_SPECIAL, *_words(size - len(_SPECIAL))]
    tokenizer = Tokenizer(models.WordLevel({word: i for i, word in enumerate(words)}, unk_token="<s>"))
    tokenizer.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    return PreTrainedTokenizerFast(tokenizer_object=tokenizer, eos_token="</s>", pad_token="<pad>")


@dataclass(frozen=True)
class Bench:
    folder: Path
    tiny: bool
    overrides: list[str]

    @property
    def length(self) -> int:
        """Of the longest prompt, and of an answer."""
        return 12 if self.tiny else 256

    @property
    def dtypes(self) -> list[str]:
        if DEVICE.type == "cpu":
            return ["bf16"]
        return ["fp16", "bf16"] if torch.cuda.get_device_capability() >= (8, 0) else ["fp16"]

    def model(self, shape: str, reward: bool = False) -> str:
        """`opt-1.3b`, `opt-350m`, `mixtral-0.5b`, or `qwen-1.5b` with its large vocabulary."""
        folder = self.folder / f"{shape}-{'reward' if reward else 'actor'}"
        if not folder.exists():
            common = {"num_labels": 1, "bos_token_id": 0, "pad_token_id": 1, "eos_token_id": 2}
            if shape.startswith("opt"):
                config = opt_config("tiny" if self.tiny else shape.removeprefix("opt-"), **common)
                config.vocab_size = _TINY["vocab_size"] if self.tiny else config.vocab_size
            elif shape.startswith("mixtral"):
                tiny = _TINY | {"intermediate_size": 64} if self.tiny else {}
                config = AutoConfig.for_model("mixtral", **_MIXTRAL | common | tiny)
            else:
                # Llama's class at Qwen2.5's sizes, since a Qwen folder gets its own kind of tokenizer.
                config = AutoConfig.for_model("llama", **_QWEN | common | (_TINY if self.tiny else {}))
            auto_class = AutoModelForSequenceClassification if reward else AutoModelForCausalLM
            torch.manual_seed(0)
            with DEVICE:
                auto_class.from_config(config).save_pretrained(folder)
            _tokenizer(config.vocab_size).save_pretrained(folder)
        return str(folder)

    def prompts(self, count: int) -> list[list[int]]:
        chance = random.Random(0)
        lengths = (chance.randint(self.length // 4, self.length) for _ in range(count))
        return [chance.choices(range(len(_SPECIAL), 2000), k=length) for length in lengths]

    def settings(self, name: str, actor: str = "opt-1.3b") -> dict[str, Any]:
        words = _words(2000)
        texts = [" ".join(words[token] for token in prompt) for prompt in self.prompts(256)]
        write_prompts(texts, self.folder / "prompts.jsonl")
        return {
            "output_dir": str(self.folder / "runs" / name),
            "actor": {"model": self.model(actor)},
            "reward": {"model": self.model("opt-350m", reward=True)},
            "data": {"path": str(self.folder / "prompts.jsonl")},
            "generation": {"max_answer_tokens": self.length},
            "train": {"steps": 5, "batch_size": 8, "dtype": self.dtypes[-1]},
            "eval": {"answers": 0},
        }
