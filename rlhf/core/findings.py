"""What a detector reports, and what the policy decides."""

from dataclasses import dataclass
from typing import Literal

Kind = str
"""Such as `eos_collapse`. docs/guards.md lists them."""
Action = Literal["warn", "tighten", "skip", "rollback", "stop"]


@dataclass(frozen=True)
class Finding:
    kind: Kind
    step: int
    message: str
    """What was seen, the likely cause and the setting to change."""

    def decided(self, action: Action, outcome: str = "") -> "Event":
        return Event(self.step, self.kind, action, f"{self.message} {outcome}".strip())


@dataclass(frozen=True)
class Event:
    step: int
    kind: Kind
    action: Action
    message: str


ADVICE: dict[Kind, str] = {
    "eos_collapse": "The reward probably pays for ending early (`rlhf check` shows it), or the learning "
    "rate is too high. Fix the reward, raise kl.coefficient or lower actor.learning_rate. "
    "If short answers are wanted, set goal.answer_words.",
    "repetition": "The reward may pay for saying a thing again, or the KL penalty may be too weak. Read the "
    "best-scored answers, and fix the reward or set a lower kl.target.",
    "no_stop": "The reward probably pays for length. Raise reward.cutoff_penalty, or "
    "generation.max_answer_tokens if longer answers are wanted.",
    "entropy_collapse": "The actor has stopped exploring, as it should once a task is solved. If this one "
    "is not, lower kl.target or set ppo.entropy_bonus.",
    "kl_blowup": "The actor is far from its reference. If its answers have got worse, lower "
    "actor.learning_rate or raise kl.coefficient.",
    "reward_saturation": "Look at the reward with `rlhf check`, and at reward.clip.",
    "critic_divergence": "The critic's learning rate is probably too high. Lower critic.learning_rate.",
    "non_finite": "The likely cause is overflow in 16-bit arithmetic, too high a learning rate or "
    "damaged weights. Use train.dtype bf16 or fp32, or lower the learning rates.",
    "gibberish": "The reward probably pays for characters or words whatever they mean, or the learning rate "
    "is too high. Fix the reward, raise kl.coefficient or lower actor.learning_rate.",
    "off_topic": "The reward probably does not care whether an answer fits its prompt. Add a reward that "
    "does, or set a lower kl.target. If answers need not depend on the prompt, set goal.same_answers.",
    "prompt_echo": "The reward probably pays for the prompt's own words. Fix the reward, or set a lower "
    "kl.target. If answers are meant to quote the prompt, set guards.warn_only to [prompt_echo].",
    "mode_collapse": "The reward probably has one favourite answer. Lower kl.target, or add a reward that "
    "reads the prompt. If prompts rightly share an answer, set goal.same_answers.",
    "reward_overoptimized": "The actor is learning the reward's flaws. The export goes back to the peak: "
    "set a lower kl.target or train.steps, or improve the reward.",
    "guards_oppose_reward": "Little can be learned while they disagree. If such answers are not wanted, "
    "fix the reward.",
    "sampler_mismatch": "The updates are computed for another model than the one that answers. Set "
    "train.fast_path=false or train.dtype=fp32, or keep texts within the model's original context length.",
}
"""The likely cause, and the setting to change."""
WARNINGS = (
    "reward_prefers_degenerate",
    "reward_collapse",
    "entropy_explosion",
    "no_signal",
    "zero_loss",
    "loss_spike",
    "poor_start",
)
"""Further kinds, whose detectors give their own advice."""


def finding(kind: Kind, step: int, seen: str) -> Finding:
    return Finding(kind, step, f"{seen}. {ADVICE[kind]}")
