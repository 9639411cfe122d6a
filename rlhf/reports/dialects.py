"""What other trainers call their figures and settings, and the translation into our names."""

import math
import re
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from functools import lru_cache

from rlhf.guards.trends import PART, Settings

_PART = re.compile(r"rewards/([^/]+)")


@dataclass(frozen=True)
class Dialect:
    settings: Settings
    names: dict[str, tuple[str, ...]]
    """Ours, and theirs in order of preference, as `_plain` writes them."""

    def translate(self, record: Mapping[str, float]) -> dict[str, float]:
        """A figure that we have no name for is kept, under its own, only if it is not finite."""
        row, left = {}, {_plain(name): value for name, value in record.items()}
        for ours, theirs in self.names.items():
            for name in theirs:
                if name in left:
                    row[ours] = left.pop(name)
                    break
        for name, value in left.items():
            if "reward" in row and (part := _PART.fullmatch(name)):
                row[PART + part[1]] = value
            elif not math.isfinite(value):
                row.setdefault(name, value)
        return _with_derived(row) if "reward" in row or "answer_tokens" in row else row

    def unknown(self, logged: Collection[str]) -> list[str]:
        """Names that look like a figure which the detectors need, in a log that has it under no known one."""
        known = {name for theirs in self.names.values() for name in theirs}
        plain = set(map(_plain, logged))
        lacking = [ours for ours in _LOOKS_LIKE if plain.isdisjoint(self.names.get(ours, ()))]
        if "reward" in lacking:  # fine-tuning logs an entropy too, and is judged by its loss
            lacking = [ours for ours in lacking if ours != "entropy"]
        others = sorted(name for name in plain - known if not name.startswith(("eval", "val")))
        return [name for name in others if any(re.search(_LOOKS_LIKE[ours], name) for ours in lacking)]


TRL = Dialect(
    Settings("learning_rate", "beta (kl_coef in PPO)", "max_completion_length", "num_generations"),
    {
        "reward": ("reward", "objective/scores", "env/reward_mean", "ppo/mean_scores"),
        "reward_std": ("reward_std", "env/reward_std", "ppo/std_scores"),
        "flat_group_share": ("frac_reward_zero_std",),
        "entropy": ("entropy", "policy/entropy_avg", "ppo/policy/entropy"),
        "answer_entropy": ("objective/entropy",),
        "answer_tokens": ("completions/mean_length", "completion_length", "tokens/responses_len_mean"),
        "cutoff_share": ("completions/clipped_ratio",),
        "kl": ("objective/kl",),
        "token_kl": ("kl",),
        "loss": ("loss",),
        "eval_loss": ("eval_loss",),
        "actor_loss": ("loss/policy_avg", "ppo/loss/policy"),
        "critic_loss": ("loss/value_avg", "ppo/loss/value"),
        "grad_norm": ("grad_norm",),
        "learning_rate": ("learning_rate", "lr", "ppo/learning_rate"),
    },
)
"""GRPO, RLOO and both PPO trainers. Unsloth, ms-swift and transformers.Trainer use the same names."""
VERL = Dialect(
    Settings("actor.optim.lr", "actor.kl_loss_coef", "data.max_response_length", "rollout.n"),
    {
        "reward": ("critic/score", "critic/rewards"),
        "reward_min": ("critic/score/min",),
        "reward_max": ("critic/score/max",),
        "advantage_min": ("critic/advantages/min",),
        "advantage_max": ("critic/advantages/max",),
        "entropy": ("actor/entropy", "actor/entropy_loss"),
        "answer_tokens": ("response_length",),
        "cutoff_share": ("response_length/clip_ratio",),
        "token_kl": ("actor/reward_kl_penalty", "critic/kl", "actor/kl_loss"),
        "actor_loss": ("actor/pg_loss",),
        "critic_loss": ("critic/vf_loss",),
        "grad_norm": ("actor/grad_norm",),
        "learning_rate": ("actor/lr",),
    },
)
OPENRLHF = Dialect(
    Settings("the actor's learning rate", "the KL coefficient", "the length limit", "n_samples_per_prompt"),
    {
        "reward": ("rollout/reward_mean", "reward", "rm"),
        "reward_std": ("group_reward_std", "rollout/reward_std"),
        "entropy": ("entropy_loss", "ent_loss"),
        "answer_tokens": ("rollout/response_length_mean", "response_length", "gen_len", "glen"),
        "cutoff_share": ("rollout/truncated_rate", "truncated", "response_clip_ratio"),
        "token_kl": ("kl",),
        "actor_loss": ("policy_loss", "act_loss", "pg"),
        "critic_loss": ("critic_loss", "cri"),
        "grad_norm": ("actor_grad_norm", "grad_norm"),
        "learning_rate": ("actor_lr", "act_lr"),
    },
)
"""Its flags change from release to release, so the advice names none of those."""
BARS = Dialect(
    Settings(learning_rate="the learning rate"),
    {
        "loss": ("loss", "gpt_loss", "train_loss_step", "train_loss"),
        "eval_loss": ("eval_loss", "val_loss"),
        "grad_norm": ("grad_norm",),
        "learning_rate": ("lr",),
    },
)

_LOOKS_LIKE = {
    "reward": "reward|score|return|advantage",
    "entropy": "entropy(?!_coef)",
    "answer_tokens": "(completion|response|answer|gen).*len",
}


@lru_cache(maxsize=4096)
def _plain(name: str) -> str:
    """Trackers put `train/` before a name, and a trainer that logs a figure's range puts `/mean` after it."""
    return name.removeprefix("train/").removesuffix("/mean")


def _with_derived(row: dict[str, float]) -> dict[str, float]:
    if tokens := row.get("answer_tokens"):
        if "token_kl" in row:
            row.setdefault("kl", row.pop("token_kl") * tokens)
        if "answer_entropy" in row:
            row.setdefault("entropy", row["answer_entropy"] / tokens)
    if {"reward", "reward_min", "reward_max"} <= row.keys():
        # The most that a deviation can be, and exact for a reward of pass or fail.
        room = (row.pop("reward_max") - row["reward"]) * (row["reward"] - row.pop("reward_min"))
        row["reward_std"] = math.sqrt(max(0.0, room))
    if "reward_std" in row and "flat_group_share" not in row:
        no_advantage = row.get("advantage_min") == row.get("advantage_max") == 0
        row["flat_batch"] = float(row["reward_std"] == 0 or no_advantage)
    flat = row.get("flat_group_share", row.get("flat_batch"))
    loss = row.get("loss", row.get("actor_loss"))
    if flat is not None and loss is not None and "grad_norm" in row:
        row["stalled"] = float(loss == row["grad_norm"] == 0 and flat <= 0.5)
    return row
