"""Times TRL's PPO trainer, for speed.py. Needs the `benchmark` extra."""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import zip_longest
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
from benchmarks.timing import Timings, peak_gigabytes
from benchmarks.workloads import Job


@contextmanager
def drawing(answers: list[list[int]], pad: int) -> Iterator[None]:
    """transformers samples as usual, at the usual cost, and is then handed these tokens."""
    multinomial, columns = torch.multinomial, zip_longest(*answers, fillvalue=pad)

    def draw(*args: Any, **kwargs: Any) -> torch.Tensor:
        return multinomial(*args, **kwargs).new_tensor(next(columns))[:, None]

    with patch.object(torch, "multinomial", draw):
        yield


def time_trl_steps(job: Job, answers: list[dict[tuple[int, ...], list[int]]]) -> Timings:
    """A step for each of our steps, with its answers: its own would have other lengths."""
    warnings.simplefilter("ignore")  # TRL calls its PPO trainer experimental
    from trl.experimental.ppo import PPOConfig, PPOTrainer, ppo_trainer

    quieten()
    actor, prompts, lora_rank = job.actor, job.prompts, job.workload.lora_rank
    timings = Timings()

    class Laps(TrainerCallback):
        def on_train_begin(self, *args: Any, **kwargs: Any) -> None:
            timings.lap()

        on_step_end = on_train_begin

    def policy() -> Any:
        return AutoModelForCausalLM.from_pretrained(actor, dtype=torch.float32)

    def scorer() -> Any:
        return AutoModelForSequenceClassification.from_pretrained(job.reward, dtype=torch.float32)

    tokenizer = AutoTokenizer.from_pretrained(actor, padding_side="left")
    if tokenizer.pad_token == tokenizer.eos_token:  # TRL masks by token id, so it needs a pad of its own
        tokenizer.pad_token = tokenizer.unk_token
    settings = PPOConfig(
        output_dir=str(job.folder / "trl"),
        per_device_train_batch_size=len(prompts),
        total_episodes=len(answers) * len(prompts),
        response_length=job.workload.answer_tokens,
        num_ppo_epochs=1,
        num_mini_batches=1,
        temperature=1.0,
        stop_token="eos",
        num_sample_generations=0,
        gradient_checkpointing=False,
        bf16=False,
        use_cpu=not torch.cuda.is_available(),
        save_strategy="no",
        report_to="none",
        disable_tqdm=True,
    )
    dataset = Dataset.from_dict({"input_ids": prompts})
    adapters = (
        LoraConfig(r=lora_rank, target_modules="all-linear", task_type="CAUSAL_LM") if lora_rank else None
    )
    trainer = PPOTrainer(
        settings,
        tokenizer,
        model=policy(),
        ref_model=None if lora_rank else policy(),
        reward_model=scorer(),
        value_model=scorer(),
        train_dataset=dataset,
        eval_dataset=dataset,
        peft_config=adapters,
        callbacks=[Laps()],
    )
    trainer.remove_callback(PrinterCallback)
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
    timings.watch(trainer.accelerator, "backward", "backward")
    trainer.train()
    timings.peak_gb = peak_gigabytes()
    return timings
