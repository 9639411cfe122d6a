"""Tiny real models, and short runs on them."""

import json
import math
import os
import subprocess
import sys
from contextlib import closing
from pathlib import Path

import torch
from safetensors.torch import load_file
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

from rlhf.config import dump_config, with_overrides
from rlhf.config.schema import GenerationConfig, TrainConfig
from rlhf.data.prompt import Prompt
from rlhf.engine.plain import PlainEngine
from rlhf.engine.start import start_engine
from rlhf.loop.ending import finish
from rlhf.loop.observer import Observer
from rlhf.rollout.distribution import Distribution
from rlhf.rollout.floor import Floor
from rlhf.rollout.generate import generate
from rlhf.tasks.train import assemble
from rlhf.toy.world import settings

CPU = torch.device("cpu")
ROOT = Path(__file__).parent.parent
REWARDS = ROOT / "tests" / "reward_functions.py"
SHORT = ("train.steps=3", "train.warmup_steps=0", "guards.probe_answers=16", "eval.answers=0")

_LLAMA = {"hidden_size": 32, "intermediate_size": 64, "num_key_value_heads": 2, "attention_dropout": 0.5}
_OPT = {"hidden_size": 32, "ffn_dim": 64, "dropout": 0.5, "attention_dropout": 0.5, "init_std": 0.2}
FAMILIES = {
    "gpt2": ("gpt2", {"n_embd": 32, "resid_pdrop": 0.5, "embd_pdrop": 0.5, "attn_pdrop": 0.5}),
    "llama": ("llama", _LLAMA),
    "opt": ("opt", {**_OPT, "word_embed_proj_dim": 32}),
    "opt-350m": ("opt", {**_OPT, "word_embed_proj_dim": 16, "do_layer_norm_before": False}),
    "qwen2": ("qwen2", _LLAMA),
    "qwen3": ("qwen3", {**_LLAMA, "head_dim": 16}),
    "mistral": ("mistral", {**_LLAMA, "sliding_window": None}),
    "sliding": ("mistral", {**_LLAMA, "sliding_window": 6}),
    "neox": ("gpt_neox", {"hidden_size": 32, "intermediate_size": 64, "hidden_dropout": 0.5}),
    "bloom": ("bloom", {"hidden_size": 32, "hidden_dropout": 0.5}),
    "bert": ("bert", {"hidden_size": 32, "intermediate_size": 64}),
}


def tiny_model(world, folder, family, auto_class=AutoModelForCausalLM, **changes):
    """Random weights, heavy dropout, and the world's tokenizer."""
    tokenizer = AutoTokenizer.from_pretrained(world / "actor")
    model_type, shape = FAMILIES[family]
    common = {"vocab_size": len(tokenizer), "num_hidden_layers": 2, "num_attention_heads": 4}
    common |= {"max_position_embeddings": 128, "initializer_range": 0.2}
    common |= {"bos_token_id": 2, "eos_token_id": 2, "pad_token_id": 1}
    torch.manual_seed(0)
    model = auto_class.from_config(AutoConfig.for_model(model_type, **(common | shape | changes))).eval()
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return model


def placed(module, tokens=12):
    return PlainEngine(TrainConfig(micro_batch_tokens=tokens), CPU, torch.float32).frozen(
        module, shard=False, offload=False
    )


def answers_of(model, vocabulary, prompts, floor=0, first_seed=0, markers=(), at_once=math.inf, **settings):
    distribution = Distribution(
        GenerationConfig(**{"max_answer_tokens": 20, **settings}), Floor(vocabulary, floor, markers)
    )
    seeds = [(first_seed + index,) for index in range(len(prompts))]
    with model.inference():
        prompts = [Prompt("", tokens) for tokens in prompts]
        return generate(model, prompts, seeds, distribution, vocabulary, at_once)


def function(name):
    return f"reward.function={REWARDS}:{name}"


def configure(world, output_dir, *overrides, short=True):
    return with_overrides(settings(world, output_dir), [*(SHORT if short else ()), *overrides])


def config_file(world, output_dir, *overrides, short=True):
    path = output_dir.with_suffix(".yaml")
    path.write_text(dump_config(configure(world, output_dir, *overrides, short=short)))
    return path


def trainer_for(config, resume=False, engine=None):
    return assemble(config, engine or start_engine(config)[0], Observer(), Path(config.output_dir), resume)


def train_with(config, before_step, resume=False, engine=None):
    """Calls `before_step(trainer, step)` ahead of each step, to inject a fault."""
    trainer = trainer_for(config, resume, engine)
    with closing(trainer.task), closing(trainer.recorder):
        return finish(
            trainer.supervisor, trainer.run(lambda: bool(before_step(trainer, trainer.progress.step + 1)))
        )


def ruin_a_weight(learner):
    name = next(name for name in learner.shapes if "fc1" in name)
    learner.write(name, "weight", torch.full(learner.shapes[name], torch.inf))


def rows(folder, log="metrics"):
    def refuse(constant):
        raise AssertionError(f"{constant} is not strict JSON")

    lines = (Path(folder) / f"{log}.jsonl").read_text().splitlines()
    return [json.loads(line, parse_constant=refuse) for line in lines]


def decisions(folder):
    return [(event["kind"], event["action"]) for event in rows(folder, "events")]


def weight_gap(first, second):
    one, other = (load_file(Path(folder) / "model.safetensors") for folder in (first, second))
    assert one.keys() == other.keys()
    return max(float((one[name] - other[name]).abs().max()) for name in one)


def environment(**extra):
    return os.environ | {
        "PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}",
        "PYTHONPATH": str(ROOT),
        "OMP_NUM_THREADS": "1",
        "GLOO_SOCKET_IFNAME": "lo",
        **extra,
    }


def run(*command, cwd=None, **extra):
    arguments = [str(part) for part in command]
    return subprocess.run(
        arguments, capture_output=True, text=True, env=environment(**extra), cwd=cwd, timeout=900
    )


def rlhf_command(*arguments, **options):
    return run(sys.executable, "-m", "rlhf", *arguments, **options)
