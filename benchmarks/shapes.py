"""Models with OPT's true shapes and vocabulary, and random weights.

python -m benchmarks.shapes FOLDER    writes actor/ (OPT-1.3b), reward/ (OPT-350m) and prompts.jsonl
"""

import json
import sys
from pathlib import Path

import torch
from transformers import AutoTokenizer, OPTConfig, OPTForCausalLM, OPTForSequenceClassification, OPTModel

from rlhf.toy.dialogues import prompts

_VOCABULARY = "FacebookAI/roberta-base"  # the same tokens as OPT's
_SHAPES = {  # width, layers, heads, output width
    "tiny": (64, 2, 4, 64),
    "small": (384, 2, 6, 64),  # just wide enough for every fast path
    "125m": (768, 12, 12, 768),
    "350m": (1024, 24, 16, 512),
    "1.3b": (2048, 24, 32, 2048),
}


def opt_config(shape: str, **more: object) -> OPTConfig:
    width, layers, heads, output_width = _SHAPES[shape]
    torch.manual_seed(0)
    return OPTConfig(
        hidden_size=width,
        ffn_dim=4 * width,
        num_hidden_layers=layers,
        num_attention_heads=heads,
        word_embed_proj_dim=output_width,
        do_layer_norm_before=shape != "350m",
        **more,
    )


def _save_tokenizer(folder: Path) -> None:
    AutoTokenizer.from_pretrained(_VOCABULARY, model_max_length=2048).save_pretrained(folder)


def write_actor(shape: str, folder: Path) -> None:
    OPTForCausalLM(opt_config(shape)).save_pretrained(folder)
    _save_tokenizer(folder)


def write_classifier(shape: str, folder: Path) -> None:
    OPTForSequenceClassification(opt_config(shape, num_labels=1)).save_pretrained(folder)
    _save_tokenizer(folder)


def write_deepspeed_chat_reward(shape: str, folder: Path) -> None:
    config = opt_config(shape)
    weights = {f"rwtransformer.{name}": tensor for name, tensor in OPTModel(config).state_dict().items()}
    config.save_pretrained(folder)
    torch.save(
        weights | {"v_head.weight": torch.randn(1, config.word_embed_proj_dim)}, folder / "pytorch_model.bin"
    )
    _save_tokenizer(folder)


def write_prompts(texts: list[str], path: Path) -> None:
    path.write_text("".join(json.dumps({"prompt": text}) + "\n" for text in texts))


def write_reported_setup(folder: Path, actor: str = "1.3b", reward: str = "350m", turns: int = 1) -> None:
    write_actor(actor, folder / "actor")
    write_deepspeed_chat_reward(reward, folder / "reward")
    write_prompts([prompt * turns for prompt in prompts()], folder / "prompts.jsonl")


if __name__ == "__main__":
    write_reported_setup(Path(sys.argv[1]))
