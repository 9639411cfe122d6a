"""Builds tiny OPT models from scratch: a tokenizer, a fine-tuned actor and a DeepSpeed-Chat reward model."""

import copy
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any

import torch
from tokenizers import Regex, Tokenizer, decoders, models, pre_tokenizers, processors, trainers
from torch import Tensor, nn
from transformers import OPTConfig, OPTForCausalLM, PreTrainedTokenizerFast

PAD, EOS = 1, 2


def train_tokenizer(texts: Iterable[str], size: int) -> Any:
    """Laid out like OPT's: BOS is EOS, and `<|endoftext|>` is seven ordinary tokens."""
    tokenizer = Tokenizer(models.BPE())
    marker_pieces = pre_tokenizers.Split(Regex(r"[<|>]|(?<=end)of(?=text)"), "isolated")
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence(
        [marker_pieces, pre_tokenizers.ByteLevel(add_prefix_space=False)]
    )
    tokenizer.decoder = decoders.ByteLevel()
    trainer = trainers.BpeTrainer(
        vocab_size=size,
        special_tokens=["<s>", "<pad>", "</s>"],
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    tokenizer.train_from_iterator(texts, trainer)
    tokenizer.post_processor = processors.TemplateProcessing(single="</s> $A", special_tokens=[("</s>", EOS)])
    return PreTrainedTokenizerFast(
        tokenizer_object=tokenizer, bos_token="</s>", eos_token="</s>", pad_token="<pad>"
    )


def new_opt(tokenizer: Any, width: int, context: int) -> Any:
    config = OPTConfig(
        vocab_size=len(tokenizer) + -len(tokenizer) % 8,
        hidden_size=width,
        word_embed_proj_dim=width,
        ffn_dim=4 * width,
        num_hidden_layers=2,
        num_attention_heads=4,
        max_position_embeddings=context,
        dropout=0.0,
    )
    return OPTForCausalLM(config)


def padded(rows: Sequence[list[int]]) -> Tensor:
    return nn.utils.rnn.pad_sequence([torch.tensor(row) for row in rows], batch_first=True, padding_value=PAD)


def fit(model: nn.Module, loss: Callable[[], Tensor], steps: int, learning_rate: float) -> None:
    optimizer = torch.optim.AdamW(model.parameters(), learning_rate, fused=True)
    for step in range(steps):
        optimizer.param_groups[0]["lr"] = learning_rate * min((step + 1) / 20, 1 - step / steps)
        loss().backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()


def fine_tune(model: Any, next_texts: Callable[[], list[list[int]]], steps: int) -> None:
    def loss() -> Tensor:
        ids = padded([[*tokens, EOS] for tokens in next_texts()])
        return model(ids, labels=ids.masked_fill(ids == PAD, -100), use_cache=False).loss

    fit(model, loss, steps, 4e-3)


class RewardModel(nn.Module):
    """DeepSpeed-Chat's layout: its state dict is that trainer's checkpoint."""

    def __init__(self, actor: Any) -> None:
        super().__init__()
        self.rwtransformer = copy.deepcopy(actor.model)
        self.v_head = nn.Linear(actor.config.word_embed_proj_dim, 1, bias=False)

    def forward(self, ids: Tensor) -> Tensor:
        return self.v_head(self.rwtransformer(ids, use_cache=False).last_hidden_state)[..., 0]

    @torch.no_grad()
    def shift(self, offset: float) -> None:
        """Add `offset` to every score. The head has no bias, so it goes into the last layer norm's."""
        direction = self.v_head.weight[0]
        self.rwtransformer.decoder.final_layer_norm.bias += offset * direction / direction.dot(direction)

    def save(self, folder: Path, tokenizer: Any) -> None:
        self.rwtransformer.config.save_pretrained(folder)
        tokenizer.save_pretrained(folder)
        torch.save(self.state_dict(), folder / "pytorch_model.bin")
