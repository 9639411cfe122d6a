"""The reward functions that ship with TRL and verl: their scores here, beside those in their own trainers.

    python benchmarks/peer_rewards.py

Needs trl 1.20 with math-verify, and verl 0.9 with mathruler, best in an environment of their own.
"""

import contextlib
import io
import json
import math
import sys
import tempfile
from pathlib import Path

import numpy as np
import torch
from datasets import Dataset
from transformers import AutoModelForCausalLM, AutoTokenizer, LlamaConfig
from trl import GRPOConfig, GRPOTrainer, rewards
from verl import DataProto
from verl.utils.reward_score import default_compute_score, geo3k, gsm8k, math_batch, math_dapo, math_reward
from verl.workers.reward_manager import BatchRewardManager, NaiveRewardManager

from rlhf.config.data import DataConfig
from rlhf.config.reward import RewardSource
from rlhf.data.prompts import load_prompts
from rlhf.rewards.function import FunctionReward
from rlhf.rewards.source import Context

TOKENIZER = AutoTokenizer.from_pretrained("HuggingFaceTB/SmolLM2-135M-Instruct")
QUESTION = [{"role": "user", "content": "What is 6 times 7?"}]
ANSWERS = [
    "<think>Six sevens.</think> It is \\boxed{42}",
    "<think>Six sevens.</think> It is \\boxed{41}",
    "Answer: 42",
    "So it is\n#### 42",
    "<answer> 42 </answer>",
    "\\boxed{\\frac{84}{2}}",
    "no no no no no no no no no no no no no no no no no no no no",
    "",
]
TOKENS = [[*TOKENIZER.encode(answer), TOKENIZER.eos_token_id] for answer in ANSWERS]
TRL_FUNCTIONS = {
    "accuracy_reward": rewards.accuracy_reward,
    "reasoning_accuracy_reward": rewards.reasoning_accuracy_reward,
    "think_format_reward": rewards.think_format_reward,
    "get_cosine_scaled_reward": rewards.get_cosine_scaled_reward(max_len=32),
    "get_repetition_penalty_reward": rewards.get_repetition_penalty_reward(),
    "get_soft_overlong_punishment": rewards.get_soft_overlong_punishment(20, 10),
}
VERL_SOURCES = {
    "openai/gsm8k": gsm8k.compute_score,
    "lighteval/MATH": math_reward.compute_score,
    "math_dapo": math_dapo.compute_score,
    "hiyouga/geometry3k": geo3k.compute_score,
    "numina_olympiads": None,
    "searchR1_nq": None,
}
"""With the scorer that `default_compute_score` hands each to, which is also run here by itself."""


def ours(function, row, folder):
    (path := folder / "rows.jsonl").write_text(json.dumps(row))
    prompts = list(load_prompts(DataConfig(path=path, held_out=0), TOKENIZER, 0).train) * len(ANSWERS)
    scores = FunctionReward(RewardSource(function=function), Context()).score(prompts, ANSWERS, TOKENS)
    return [math.nan if score is None else score for score in scores]


def in_trl(row, folder):
    shape = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1}
    trainer = GRPOTrainer(
        AutoModelForCausalLM.from_config(LlamaConfig(vocab_size=len(TOKENIZER), **shape)),
        reward_funcs=list(TRL_FUNCTIONS.values()),
        args=GRPOConfig(str(folder), use_cpu=True, bf16=False, report_to=[]),
        train_dataset=Dataset.from_list([row]),
        processing_class=TOKENIZER,
    )
    completions = [[{"role": "assistant", "content": answer}] for answer in ANSWERS]
    count = len(ANSWERS)
    return trainer._calculate_rewards([row] * count, [QUESTION] * count, completions, TOKENS).T.tolist()


def in_verl(manager, function, row):
    padded = TOKENIZER.pad({"input_ids": TOKENS}, padding_side="right", return_tensors="pt")
    prompts = torch.ones(len(ANSWERS), 1, dtype=torch.long)
    tensors = {"prompts": prompts, "responses": padded["input_ids"]}
    tensors["attention_mask"] = torch.cat([prompts, padded["attention_mask"]], 1)
    names = ("data_source", "reward_model", "extra_info")
    columns = {name: np.array([row[name]] * len(ANSWERS), dtype=object) for name in names}
    return manager(TOKENIZER, 0, function)(DataProto.from_dict(tensors, columns)).sum(1).tolist()


def verl_row(source):
    truth = {"target": ["42"]} if source.startswith("search") else "42"
    rule = {"style": "rule", "ground_truth": truth}
    return {"data_source": source, "prompt": QUESTION, "reward_model": rule, "extra_info": {"index": 0}}


def comparisons(folder):
    row = {"prompt": QUESTION, "solution": "$42$"}
    for (name, function), theirs in zip(TRL_FUNCTIONS.items(), in_trl(row, folder), strict=True):
        yield f"trl {name}", ours(function, row, folder), theirs
    for source, scorer in VERL_SOURCES.items():
        theirs = in_verl(NaiveRewardManager, default_compute_score, row := verl_row(source))
        yield f"verl default_compute_score, {source}", ours(default_compute_score, row, folder), theirs
        if scorer:
            yield f"verl {scorer.__module__.rpartition('.')[2]}", ours(scorer, row, folder), theirs
    batched, row = math_batch.compute_score_batched, verl_row("lighteval/MATH")
    yield "verl math_batch", ours(batched, row, folder), in_verl(BatchRewardManager, batched, row)


def main():
    with tempfile.TemporaryDirectory() as folder, contextlib.redirect_stdout(io.StringIO()):
        results = list(comparisons(Path(folder)))
    agree = [np.allclose(here, there, atol=1e-6, equal_nan=True) for _, here, there in results]
    for (name, here, _), same in zip(results, agree, strict=True):
        print(f"{'equal' if same else 'DIFFERENT':10}{name:52}{' '.join(f'{score:5.2f}' for score in here)}")
    return not all(agree)


if __name__ == "__main__":
    sys.exit(main())
