"""The fast paths against the plain ones, and the speed of decoding."""

from collections.abc import Iterator
from statistics import median
from typing import Any

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from benchmarks.gpu.bench import DEVICE, Bench
from benchmarks.timing import now, print_profile
from rlhf.config.schema import GenerationConfig, LearnerConfig, TrainConfig
from rlhf.data.prompt import Prompt
from rlhf.engine.plain import PlainEngine
from rlhf.engine.start import DTYPES
from rlhf.models.actor import load_language_model
from rlhf.models.loading import LoadOptions
from rlhf.rollout.answer import Answer
from rlhf.rollout.content import Vocabulary
from rlhf.rollout.distribution import Distribution
from rlhf.rollout.floor import Floor
from rlhf.rollout.generate import generate


class Actor:
    def __init__(self, location: str, dtype: str, end_ids: range = range(2, 3)) -> None:
        engine = PlainEngine(TrainConfig(), DEVICE, DTYPES[dtype])
        self.placed: Any = engine.learner(load_language_model(location, LoadOptions()), LearnerConfig())
        self.placed.can_replay = True
        tokenizer = AutoTokenizer.from_pretrained(location)
        self.vocabulary = Vocabulary(tokenizer, len(tokenizer), end_ids, [], DEVICE)

    def answers(self, prompts: list[list[int]], tokens: int, floor: int = 0, rows: int = 64) -> list[Answer]:
        distribution = Distribution(GenerationConfig(max_answer_tokens=tokens), Floor(self.vocabulary, floor))
        seeds = [(row,) for row in range(len(prompts))]
        with self.placed.inference():
            return generate(
                self.placed, [Prompt("", p) for p in prompts], seeds, distribution, self.vocabulary, rows
            )


def _logprobs_and_gradient(model: Any, logits: torch.Tensor, answers: list[Answer]) -> list[torch.Tensor]:
    tokens = torch.tensor([token for answer in answers for token in answer.tokens], device=DEVICE)
    logprobs = logits.float().log_softmax(-1).gather(1, tokens[:, None])[:, 0]
    gradients = torch.autograd.grad(logprobs.sum(), list(model.parameters()))
    return [logprobs.detach(), torch.cat([gradient.to_dense().flatten() for gradient in gradients])]


def _plainly(model: Any, answers: list[Answer], dtype: str) -> list[torch.Tensor]:
    with torch.autocast(DEVICE.type, DTYPES[dtype], enabled=dtype != "fp32"):
        spans = [answer.span for answer in answers]
        logits = [model(torch.tensor([s.tokens], device=DEVICE)).logits[0, s.first :] for s in spans]
    return _logprobs_and_gradient(model, torch.cat(logits), answers)


def fast_paths(bench: Bench) -> Iterator[tuple[bool, str]]:
    """Errors are from plain transformers in fp32. Ours may be twice those that it makes in the same type."""
    prompts = bench.prompts(4)
    prompts += prompts[-1:] * 2  # a group, which computes its prompt once
    for shape in ("opt-1.3b", "opt-350m", "qwen-1.5b"):
        plain = AutoModelForCausalLM.from_pretrained(bench.model(shape)).to(DEVICE).eval()
        for dtype in bench.dtypes:
            # One token in 30 ends an answer, so that rows finish at different times.
            actor = Actor(bench.model(shape), dtype, range(2, plain.config.vocab_size // 30))
            answers = actor.answers(prompts, min(48, bench.length), rows=3)  # the batch gets refilled
            module = actor.placed.module
            logits = actor.placed(module.batch([answer.span for answer in answers]))
            trained, gradient = _logprobs_and_gradient(module, logits, answers)
            exact, exact_gradient = _plainly(plain, answers, "fp32")
            usual, usual_gradient = _plainly(plain, answers, dtype)
            sampled = torch.cat([answer.logprobs for answer in answers])
            errors = [float((each - exact).abs().mean()) for each in (sampled, trained, usual)]
            drifts = [
                float(g.dist(exact_gradient) / exact_gradient.norm()) for g in (gradient, usual_gradient)
            ]
            yield (
                max(errors[:2]) <= 2 * errors[2] and drifts[0] <= 2 * drifts[1],
                f"{shape} {dtype}: log-probabilities off by {errors[0]:.1e} sampled and {errors[1]:.1e} "
                f"trained (plain {errors[2]:.1e}); gradient by {drifts[0]:.1e} (plain {drifts[1]:.1e})",
            )
            del gradient, exact_gradient, usual_gradient
    actor.placed.module.register_forward_hook(lambda module, inputs, logits: logits + 0 * logits.sum().item())
    without_graph = actor.answers(prompts, min(48, bench.length), rows=3)
    same = [answer.tokens for answer in without_graph] == [answer.tokens for answer in answers]
    yield same, "a model that cannot be recorded gives the same answers with no graph"


def decoding(bench: Bench) -> Iterator[tuple[bool, str]]:
    for shape in ("opt-1.3b", "opt-350m", "qwen-1.5b"):
        actor = Actor(bench.model(shape), bench.dtypes[-1])
        for rows in (8, 64):
            rates = {}
            for replay, repeats in ((True, 3), (False, 1)):
                actor.placed.can_replay, seconds = replay, []
                for _ in range(repeats):
                    start = now()
                    actor.answers(bench.prompts(rows), bench.length, floor=bench.length)
                    seconds.append(now() - start)
                rates[replay] = rows * bench.length / median(seconds)
            yield (
                True,
                f"{shape}, {rows} answers: {rates[True]:,.0f} tokens/s; {rates[False]:,.0f} with no graph",
            )
        if shape != "opt-350m":
            actor.placed.can_replay = True
            print_profile(lambda actor=actor: actor.answers(bench.prompts(8), bench.length, floor=8))
