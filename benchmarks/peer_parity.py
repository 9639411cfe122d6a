"""Advantages, loss and gradients beside TRL's and verl's, on a fixed batch: python -m benchmarks.peer_parity

Needs trl and verl, in an environment of their own: docs/algorithms.md says how to make one.

The reference, the model that sampled and the model in training all differ, so there is a KL and ratios are
clipped. Ours is a real step's update, in several forward passes. TRL's is its trainer's own scoring and loss.
verl's is its `core_algos`, on log-probabilities from plain transformers.
"""

import copy
import json
import sys
import tempfile
from dataclasses import dataclass
from importlib.metadata import version
from pathlib import Path
from typing import Any, NamedTuple
from unittest.mock import patch

import numpy as np
import torch
from datasets import Dataset
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence
from transformers import AutoModelForCausalLM, AutoTokenizer

from benchmarks.measuring import quieten
from rlhf.config import with_overrides
from rlhf.engine.start import plain_engine
from rlhf.loop.task import StepPlan
from rlhf.rollout.sampler import Rollout
from rlhf.tasks.inputs import read_inputs
from rlhf.tasks.rl.task import RLTask
from rlhf.toy import tiny

TOLERANCE = 1e-5
GROUP, ANSWERS, LONGEST, BETA = 4, 16, 12, 0.05
PROMPTS = ["a b", "b a c c", "c", "a a b"]
REWARDS = [1.0, 0.0, 0.0, 1.0, 0.5, 0.5, 0.5, 0.5, -2.0, 0.3, 1.7, 0.9, 0.0, 0.0, 0.0, 3.0]


@dataclass(frozen=True)
class Case:
    name: str
    ours: str
    trl: dict[str, Any] | None = None
    verl: dict[str, Any] | None = None


KL_IN_LOSS = f"group.scale=group group.kl_in=loss kl.coefficient={BETA}"
RLOO = f"algorithm=rloo kl.coefficient={BETA}"
CASES = [
    Case("the batch's deviation", "group.scale=batch", {"scale_rewards": "batch"}),
    Case("TRL's defaults", "group.scale=group", {}, {}),
    Case("our GRPO, no KL", "", {"scale_rewards": "none"}, {"divide": False}),
    Case(
        "Dr. GRPO",
        "group.average=constant",
        {"scale_rewards": "none", "loss_type": "dr_grpo"},
        {"divide": False, "average": "seq-mean-token-sum-norm"},
    ),
    Case("DAPO's clip", "group.scale=group ppo.clip_high=0.28", {"epsilon_high": 0.28}, {"clip_high": 0.28}),
    Case(
        "GSPO",
        "group.scale=group group.average=answer group.ratio=sequence ppo.clip=0.03",
        {"loss_type": "grpo", "importance_sampling_level": "sequence", "epsilon": 0.03},
        {"average": "seq-mean-token-mean", "loss": "gspo", "clip": 0.03, "clip_high": 0.03},
    ),
    Case("KL in the loss", KL_IN_LOSS, {"beta": BETA}),
    Case(
        "the GRPO paper",
        f"{KL_IN_LOSS} group.kl_correction=false group.average=answer",
        {"beta": BETA, "use_bias_correction_kl": False, "loss_type": "grpo"},
        {"kl_in_loss": BETA, "average": "seq-mean-token-mean"},
    ),
    Case("KL in the reward", f"kl.coefficient={BETA}", None, {"divide": False, "kl": BETA}),
    Case("TRL's RLOO", f"{RLOO} group.average=sum", {"beta": BETA}),
    Case("verl's RLOO", f"{RLOO} group.ratio=token", None, {"rloo": True, "kl": BETA}),
]


class Figures(NamedTuple):
    advantages: Tensor
    loss: Tensor
    gradients: Tensor


class World:
    def __init__(self, folder: Path) -> None:
        self.folder, self.models = folder, dict[str, Any]()
        torch.manual_seed(0)
        tokenizer = tiny.train_tokenizer(PROMPTS, 270)
        model = tiny.new_opt(tokenizer, width=32, context=32).eval()
        for name in ("reference", "sampler", "learner"):
            for weight in model.parameters():
                weight.data += 0.02 * torch.randn_like(weight)
            self.models[name] = copy.deepcopy(model)
            model.save_pretrained(self.folder / name)
            tokenizer.save_pretrained(self.folder / name)
        # Many tokens end an answer, so that lengths differ.
        self.stop_tokens = list(range(10, 50))
        (self.folder / "prompts.txt").write_text("\n".join(PROMPTS))


def gradients_of(model: Any) -> Tensor:
    return torch.cat([weight.grad.flatten() for weight in model.parameters()])


def ours(world: World, case: Case) -> tuple[Figures, Rollout, float]:
    """With the batch that it sampled, and the share of tokens that were clipped."""
    settings = {
        "algorithm": "grpo",
        "actor": {"model": world.folder / "sampler"},
        "reference": {"model": world.folder / "reference"},
        "reward": {"function": lambda completions: [0.0] * len(completions)},
        "data": {"path": world.folder / "prompts.txt", "held_out": 0},
        "generation": {
            "max_answer_tokens": LONGEST,
            "min_answer_tokens": 0,
            "stop_tokens": world.stop_tokens,
        },
        "train": {"batch_size": ANSWERS, "micro_batch_tokens": 40},
        "group": {"size": GROUP, "flat_share": 1},
        "kl": {"coefficient": 0},
        "guards": {"probe_answers": 2},
        "eval": {"answers": 0},
    }
    config = with_overrides(settings, case.ours.split())
    task = RLTask(read_inputs(config, lambda _: None), plain_engine(config)[0], lambda _: None)
    task.begin(None)
    rollout, model = task.roll_out(0), task.actor.module.transformer
    model.load_state_dict(world.models["learner"].state_dict())
    with (
        patch.object(task.actor, "step", return_value=0.0),  # leaves the gradients where they are
        patch.object(task.algorithm, "begin", wraps=task.algorithm.begin) as begin,
    ):
        updates = task.updater.update(rollout, REWARDS, config.kl.coefficient, StepPlan(1, 0, 1.0))
    advantages = torch.stack([item.advantages[0] for item in begin.call_args.args[0].own.values()])
    figures = Figures(advantages, torch.tensor(updates.mean("actor_loss")), gradients_of(model))
    return figures, rollout, updates.mean("clip_share") or 0.0


def from_trl(world: World, case: Case, rollout: Rollout) -> Figures:
    import trl

    is_rloo = "rloo" in case.ours
    trainer_class, settings = (
        (trl.RLOOTrainer, trl.RLOOConfig) if is_rloo else (trl.GRPOTrainer, trl.GRPOConfig)
    )
    arguments = settings(
        output_dir=str(world.folder / "trl"),
        per_device_train_batch_size=ANSWERS,
        num_generations=GROUP,
        max_completion_length=LONGEST,
        num_iterations=2,  # it then keeps the log-probabilities of the model that sampled
        disable_dropout=True,
        gradient_checkpointing=False,
        use_cpu=True,
        bf16=False,
        report_to=[],
        **(case.trl or {}),
    )
    rows = [{"prompt": prompt.text} for prompt in rollout.prompts]
    trainer = trainer_class(
        model=str(world.folder / "reference"),
        reward_funcs=lambda completions, **_: REWARDS,
        args=arguments,
        train_dataset=Dataset.from_list(rows),
        processing_class=AutoTokenizer.from_pretrained(world.folder / "reference", padding_side="left"),
    )
    model, answers = trainer.model.train(), [answer.tokens for answer in rollout.answers]
    model.load_state_dict(world.models["sampler"].state_dict())
    with patch.object(
        trainer, "_generate_single_turn", return_value=answers if is_rloo else (answers, None, None)
    ):
        inputs = trainer._generate_and_score_completions(rows)
    model.load_state_dict(world.models["learner"].state_dict())
    trainer.current_gradient_accumulation_steps = 1
    loss = trainer.compute_loss(model, inputs)
    loss.backward()
    return Figures(inputs["advantages"], loss.detach(), gradients_of(model))


def log_probabilities(model: Any, rollout: Rollout) -> Tensor:
    """[answers, LONGEST], one unpadded answer at a time."""
    rows = []
    for answer in rollout.answers:
        ids = torch.tensor(answer.prompt.tokens + answer.tokens)
        every = model(ids[None, :-1]).logits[0].log_softmax(1).gather(1, ids[1:, None])[:, 0]
        rows.append(every[-len(answer.tokens) :])
    return pad_sequence(rows, batch_first=True)


def from_verl(world: World, case: Case, rollout: Rollout) -> Figures:
    from verl.trainer.ppo import core_algos
    from verl.workers.config import ActorConfig

    wanted, model = case.verl or {}, AutoModelForCausalLM.from_pretrained(world.folder / "learner")
    with torch.no_grad():
        reference, old = (log_probabilities(world.models[name], rollout) for name in ("reference", "sampler"))
    lengths = torch.tensor([len(answer.tokens) for answer in rollout.answers])
    mask, groups = (torch.arange(LONGEST) < lengths[:, None]).float(), np.arange(ANSWERS) // GROUP
    rewards = -wanted.get("kl", 0) * core_algos.kl_penalty(old, reference, "k1") * mask
    rewards[range(ANSWERS), lengths - 1] += torch.tensor(REWARDS)
    if wanted.get("rloo"):
        advantages, _ = core_algos.compute_rloo_outcome_advantage(rewards, mask, groups)
    else:
        # It adds 1e-6 to the deviation unless told otherwise; TRL and we add 1e-4.
        divide = wanted.get("divide", True)
        advantages, _ = core_algos.compute_grpo_outcome_advantage(rewards, mask, groups, 1e-4, divide)
    settings = ActorConfig(
        strategy="fsdp",
        rollout_n=GROUP,
        ppo_micro_batch_size_per_gpu=ANSWERS,
        clip_ratio_low=wanted.get("clip", 0.2),
        clip_ratio_high=wanted.get("clip_high", 0.2),
        clip_ratio_c=torch.inf,  # a second clip, which TRL and we do not have
    )
    now, average = log_probabilities(model, rollout), wanted.get("average", "token-mean")
    policy_loss = core_algos.get_policy_loss_fn(wanted.get("loss", "vanilla"))
    loss, _ = policy_loss(old, now, advantages, mask, average, settings)
    kl = core_algos.agg_loss(core_algos.kl_penalty(now, reference, "k3"), mask, average)
    loss = loss + wanted.get("kl_in_loss", 0) * kl
    loss.backward()
    return Figures(advantages[:, 0], loss.detach(), gradients_of(model))


def main() -> None:
    quieten()
    print(json.dumps({name: version(name) for name in ("trl", "verl", "torch", "transformers")}))
    print("| Settings | Peer | Advantages | Loss | Gradients | Largest gradient | Clipped |")
    print("| --- " * 7 + "|")
    gaps: list[float] = []
    with tempfile.TemporaryDirectory() as folder:
        world = World(Path(folder))
        for case in CASES:
            own, rollout, clipped = ours(world, case)
            for peer, settings, compute in (("TRL", case.trl, from_trl), ("verl", case.verl, from_verl)):
                if settings is not None:
                    theirs = compute(world, case, rollout)
                    gaps += [float((a - b).abs().max()) for a, b in zip(own, theirs, strict=True)]
                    cells = [f"{gap:.0e}" for gap in gaps[-3:]]
                    cells += [f"{own.gradients.abs().max():.2f}", f"{clipped:.0%}"]
                    print(f"| {case.name} | {peer} | {' | '.join(cells)} |", flush=True)
    if not all(gap <= TOLERANCE for gap in gaps):
        sys.exit(f"A difference is above {TOLERANCE}.")


if __name__ == "__main__":
    main()
