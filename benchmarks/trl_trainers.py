"""TRL's trainers on a job. PPO needs TRL 1.12, the last release that has it."""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import zip_longest
from statistics import fmean
from typing import Any
from unittest.mock import patch

import torch
from datasets import Dataset
from peft import LoraConfig
from transformers import (
    AutoModelForCausalLM,
    AutoModelForSequenceClassification,
    AutoTokenizer,
    PrinterCallback,
    TrainerCallback,
)

from benchmarks.measuring import quieten
from benchmarks.surface_rewards import long_words
from benchmarks.timing import Timings, peak_gigabytes
from benchmarks.workloads import Job
from rlhf.config.schema import KLConfig
from rlhf.data.prompt import Prompt


@contextmanager
def drawing(answers: list[list[int]], pad: int) -> Iterator[None]:
    """transformers samples as usual, at the usual cost, and is then handed these tokens."""
    multinomial, columns = torch.multinomial, zip_longest(*answers, fillvalue=pad)

    def draw(*args: Any, **kwargs: Any) -> torch.Tensor:
        return multinomial(*args, **kwargs).new_tensor(next(columns))[:, None]

    with patch.object(torch, "multinomial", draw):
        yield


def trl_trainer(job: Job, prompts: list[Prompt], steps: int, dtype: str, passes: int = 1) -> Any:
    """More `passes` take a step's answers in parts, for less memory."""
    warnings.simplefilter("ignore")  # TRL calls its PPO trainer experimental
    quieten()
    common = {
        "output_dir": str(job.folder / "trl"),
        "per_device_train_batch_size": job.workload.answers // passes,
        "gradient_accumulation_steps": passes,
        "temperature": 1.0,
        "gradient_checkpointing": False,
        "bf16": dtype == "bf16",
        "use_cpu": not torch.cuda.is_available(),
        "save_strategy": "no",
        "report_to": "none",
        "disable_tqdm": True,
    }
    rank = job.workload.lora_rank
    adapters = LoraConfig(r=rank, target_modules="all-linear", task_type="CAUSAL_LM") if rank else None
    trainer = (_ppo if job.reward else _grpo)(job, prompts, steps, common, adapters)
    trainer.remove_callback(PrinterCallback)
    return trainer


def _grpo(job: Job, prompts: list[Prompt], steps: int, common: dict[str, Any], adapters: Any) -> Any:
    from trl import GRPOConfig, GRPOTrainer

    settings = GRPOConfig(
        **common,
        max_steps=steps,
        num_generations=job.workload.group,
        max_completion_length=job.workload.answer_tokens,
        beta=KLConfig().coefficient,
        model_init_kwargs={"dtype": torch.float32},
    )
    texts = AutoTokenizer.from_pretrained(job.actor).batch_decode([prompt.tokens for prompt in prompts])

    def reward(completions: list[str], **columns: Any) -> list[float]:
        return long_words(completions)

    return GRPOTrainer(
        job.actor, reward, settings, Dataset.from_dict({"prompt": texts}), peft_config=adapters
    )


def _ppo(job: Job, prompts: list[Prompt], steps: int, common: dict[str, Any], adapters: Any) -> Any:
    from trl.experimental.ppo import PPOConfig, PPOTrainer

    def policy() -> Any:
        return AutoModelForCausalLM.from_pretrained(job.actor, dtype=torch.float32)

    def scorer() -> Any:
        return AutoModelForSequenceClassification.from_pretrained(job.reward, dtype=torch.float32)

    tokenizer = AutoTokenizer.from_pretrained(job.actor, padding_side="left")
    if tokenizer.pad_token == tokenizer.eos_token:  # TRL masks by token id, so it needs a pad of its own
        tokenizer.pad_token = tokenizer.unk_token
    settings = PPOConfig(
        **common,
        total_episodes=steps * job.workload.answers,
        response_length=job.workload.answer_tokens,
        num_ppo_epochs=1,
        num_mini_batches=1,
        stop_token="eos",
        num_sample_generations=0,
    )
    dataset = Dataset.from_dict({"input_ids": [prompt.tokens for prompt in prompts]})
    return PPOTrainer(
        settings,
        tokenizer,
        model=policy(),
        ref_model=None if adapters else policy(),
        reward_model=scorer(),
        value_model=scorer(),
        train_dataset=dataset,
        eval_dataset=dataset,
        peft_config=adapters,
    )


def time_trl_steps(job: Job, answers: list[dict[tuple[int, ...], list[int]]], dtype: str) -> Timings:
    """A step for each of ours."""
    trainer, timings = trl_trainer(job, job.prompts, len(answers), dtype), Timings()

    class Laps(TrainerCallback):
        def on_train_begin(self, *args: Any, **kwargs: Any) -> None:
            timings.lap()

        on_step_end = on_train_begin

    trainer.add_callback(Laps())
    timings.watch(trainer.accelerator, "backward", "backward")
    if job.reward:
        _watch_ppo(timings, answers)
    else:
        _watch_grpo(timings, trainer)
    trainer.train()
    timings.peak_gb = peak_gigabytes()
    return timings


def _watch_grpo(timings: Timings, trainer: Any) -> None:
    """It keeps its own answers: padded to the longest, they cost the same whatever they say."""
    generate = trainer._generate_single_turn

    def noting_lengths(*arguments: Any, **options: Any) -> Any:
        drawn = generate(*arguments, **options)
        timings.answer_tokens.append(fmean(map(len, drawn[0])))
        return drawn

    trainer._generate_single_turn = noting_lengths
    timings.watch(trainer, "_generate_single_turn", "generation")
    timings.watch(trainer, "_get_per_token_logps_and_entropies", "reference and training forward")


def _watch_ppo(timings: Timings, answers: list[dict[tuple[int, ...], list[int]]]) -> None:
    """It is handed our answers, since its own would have other lengths."""
    from trl.experimental.ppo import ppo_trainer

    generate, truncate = ppo_trainer.generate, ppo_trainer.truncate_response

    def with_our_answers(model: Any, queries: torch.Tensor, pad: int, config: Any) -> Any:
        ours = answers[len(timings.steps)]
        with drawing([ours[tuple(row[row != pad].tolist())] for row in queries], pad):
            return generate(model, queries, pad, config)

    def noting_lengths(stop: int, pad: int, responses: torch.Tensor) -> torch.Tensor:
        kept = truncate(stop, pad, responses)
        timings.answer_tokens.append(float((kept != pad).sum(1).float().mean()))
        return kept

    ppo_trainer.generate, ppo_trainer.truncate_response = with_our_answers, noting_lengths
    timings.watch(ppo_trainer, "batch_generation", "generation")
    timings.watch(ppo_trainer, "get_reward", "reward and old values")
    timings.watch(ppo_trainer, "forward", "reference and training forward")
