"""Builds a task's starting model: a tiny Llama that can give the long answer, but mostly guesses."""

from pathlib import Path
from random import Random
from typing import Any

import torch
from tokenizers import Regex, Tokenizer, decoders, models, pre_tokenizers, processors
from torch import Tensor, nn
from transformers import LlamaConfig, LlamaForCausalLM, PreTrainedTokenizerFast

from benchmarks.verifiable.task import Task

SPECIAL = ("<pad>", "<s>", "</s>", "<unk>")
PAD, BOS, EOS = 0, 1, 2
# A word or a sign with the space before it, or a line break with its indent.
PIECE = r"\n *(?= )|\n| ?\w+| ?[^\w\s]"
WIDTH = 48
RATE = 6e-3
# Short answers for each long one. The skill is learned sooner from long ones, so the habit comes last.
SHORT_AT_FIRST, SHORT_AT_LAST = 0.25, 3.5
HABIT_FROM = 0.7

Example = tuple[str, str]


def new_tokenizer(texts: list[str]) -> Any:
    split = pre_tokenizers.Split(Regex(PIECE), "isolated")
    pieces = sorted({piece for text in texts for piece, _ in split.pre_tokenize_str(text)})
    tokenizer = Tokenizer(
        models.WordLevel({piece: n for n, piece in enumerate([*SPECIAL, *pieces])}, "<unk>")
    )
    tokenizer.pre_tokenizer = split
    tokenizer.decoder = decoders.Fuse()
    tokenizer.post_processor = processors.TemplateProcessing(single="<s> $A", special_tokens=[("<s>", BOS)])
    return PreTrainedTokenizerFast(
        tokenizer_object=tokenizer, pad_token="<pad>", bos_token="<s>", eos_token="</s>", unk_token="<unk>"
    )


def new_llama(vocabulary: int) -> Any:
    config = LlamaConfig(
        vocab_size=vocabulary,
        hidden_size=WIDTH,
        intermediate_size=2 * WIDTH,
        num_hidden_layers=2,
        num_attention_heads=4,
        max_position_embeddings=1024,
        # The defaults suit wide models and long texts; with these, a tiny one learns sooner.
        initializer_range=0.08,
        rope_parameters={"rope_type": "default", "rope_theta": 1000.0},
        pad_token_id=PAD,
        bos_token_id=BOS,
        eos_token_id=EOS,
    )
    return LlamaForCausalLM(config)


def answer_losses(model: Any, tokenizer: Any, examples: list[Example]) -> Tensor:
    """The loss of each answer token."""
    encode = tokenizer.backend_tokenizer.encode
    rows = [torch.tensor([*encode(prompt + answer).ids, EOS]) for prompt, answer in examples]
    ids = nn.utils.rnn.pad_sequence(rows, batch_first=True, padding_value=PAD)
    starts = torch.tensor([len(encode(prompt)) for prompt, _ in examples])
    scored = ((ids != PAD) & (torch.arange(ids.shape[1]) >= starts[:, None]))[:, 1:]
    logits = model(ids[:, :-1], use_cache=False).logits
    return nn.functional.cross_entropy(logits[scored], ids[:, 1:][scored], reduction="none")


def fine_tune(model: Any, tokenizer: Any, task: Task, prompts: list[str], random: Random) -> None:
    optimizer = torch.optim.AdamW(model.parameters(), RATE, betas=(0.9, 0.98), fused=True)
    for step in range(task.tuning_steps):
        done = step / task.tuning_steps
        optimizer.param_groups[0]["lr"] = RATE * min((step + 1) / 20, 1, 2 * (1 - done))
        shorts = round(task.tuning_batch * (SHORT_AT_FIRST if done < HABIT_FROM else SHORT_AT_LAST))
        # One pass for each form, so that short answers are not padded to the long ones.
        batches = [
            [(prompt, answer(prompt, random)) for prompt in random.choices(prompts, k=count)]
            for answer, count in ((task.long_answer, task.tuning_batch), (task.short_answer, shorts))
        ]
        torch.cat([answer_losses(model, tokenizer, batch) for batch in batches]).mean().backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()


def build(task: Task, folder: Path) -> None:
    random = Random(0)
    prompts, _ = task.split()
    forms = (task.long_answer, task.short_answer)
    tokenizer = new_tokenizer([prompt + answer(prompt, random) for prompt in prompts for answer in forms])
    torch.manual_seed(0)
    model = new_llama(len(tokenizer))
    fine_tune(model, tokenizer, task, prompts, random)
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
