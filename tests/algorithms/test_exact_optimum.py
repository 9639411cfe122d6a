"""Expected reward minus β times the KL from the reference is greatest at reference × exp(reward ÷ β).

In a world of three words every answer can be listed, so that optimum and a trained actor's objective are both
exact. They are worked out with plain transformers, and none of the trainer's code.
"""

import itertools

import pytest
import torch
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import AutoModelForCausalLM, GPT2Config, GPT2LMHeadModel, PreTrainedTokenizerFast

import rlhf

ALGORITHMS = {"ppo": {}, "grpo": {"algorithm": "grpo"}, "rloo": {"algorithm": "rloo"}}
"""The sections of the config that each one needs."""

BETA = 0.5
LONGEST = 3
END, WORDS = "</s>", ["red", "green", "blue"]
TOKENS = [END, *WORDS]
PROMPTS = ["red", "blue"]
ANSWERS = [
    [*words, END][:LONGEST]
    for length in range(LONGEST + 1)
    for words in itertools.product(WORDS, repeat=length)
]


def reward(prompt, words):
    """Depends on the prompt, on the order of the words and on when the answer ends."""
    return words.count(prompt) - 0.4 * len(words) + 1.5 * (words[:1] == ["green"] and len(words) == 2)


def score(prompts, completions):
    return [reward(prompt, answer.split()) for prompt, answer in zip(prompts, completions, strict=True)]


def write_reference(folder):
    words = Tokenizer(models.WordLevel({token: index for index, token in enumerate(TOKENS)}, END))
    words.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    PreTrainedTokenizerFast(tokenizer_object=words, eos_token=END).save_pretrained(folder)
    # With rotary positions and no BOS, `blue` and `blue blue` look alike, and the optimum is out of reach.
    shape = {"n_embd": 32, "n_layer": 2, "n_head": 4, "n_positions": 16, "initializer_range": 0.1}
    config = GPT2Config(**shape, vocab_size=len(TOKENS), bos_token_id=0, eos_token_id=0)
    torch.manual_seed(0)
    GPT2LMHeadModel(config).save_pretrained(folder)


@torch.no_grad()
def log_probabilities(folder):
    """[prompts, answers]"""
    model = AutoModelForCausalLM.from_pretrained(folder)

    def of(prompt, answer):
        ids = torch.tensor([TOKENS.index(token) for token in (prompt, *answer)])
        return model(ids[None, :-1]).logits[0].double().log_softmax(1).gather(1, ids[1:, None]).sum()

    table = torch.tensor([[of(prompt, answer) for answer in ANSWERS] for prompt in PROMPTS])
    assert table.exp().sum(1).tolist() == pytest.approx([1] * len(PROMPTS)), "an answer is not listed"
    return table


@pytest.mark.parametrize("algorithm", ALGORITHMS)
def test_training_reaches_the_exact_optimum(tmp_path, algorithm):
    assert share_of_the_optimum(tmp_path, lambda reference: ALGORITHMS[algorithm]) >= 0.95


def share_of_the_optimum(tmp_path, more_settings):
    """`more_settings` is given the reference's folder."""
    write_reference(tmp_path / "reference")
    (tmp_path / "prompts.txt").write_text("\n".join(PROMPTS))
    more = dict(more_settings(tmp_path / "reference"))
    config = rlhf.Config(
        output_dir=tmp_path / "run",
        actor={"model": tmp_path / "reference", "learning_rate": 2e-3},
        data={"path": tmp_path / "prompts.txt", "held_out": 0},
        train={"steps": 120, "batch_size": 64, "schedule": "linear"} | more.pop("train", {}),
        kl={"coefficient": BETA, "target": None},
        eval={"answers": 0},
        # Each of these protections changes the objective on purpose.
        reward={"function": score, "calibrate": False, "cutoff_penalty": 0},
        generation={"max_answer_tokens": LONGEST, "min_answer_tokens": 0} | more.pop("generation", {}),
        guards={"enabled": False},
        **more,
    )
    rlhf.train(config)

    reference, actor = (log_probabilities(tmp_path / name) for name in ("reference", "run/actor"))
    texts = [[word for word in answer if word != END] for answer in ANSWERS]
    rewards = torch.tensor([[reward(prompt, words) for words in texts] for prompt in PROMPTS])

    def objective(policy):
        return float((policy.exp() * (rewards - BETA * (policy - reference))).sum(1).mean())

    optimum = (reference + rewards / BETA).log_softmax(1)
    return (objective(actor) - objective(reference)) / (objective(optimum) - objective(reference))
