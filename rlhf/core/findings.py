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
    """What was seen, and the setting to change."""

    def decided(self, action: Action, outcome: str = "") -> "Event":
        return Event(self.step, self.kind, action, f"{self.message} {outcome}".strip())


@dataclass(frozen=True)
class Event:
    step: int
    kind: Kind
    action: Action
    message: str


ADVICE: dict[Kind, str] = {
    "eos_collapse": "`rlhf check` shows whether the reward pays for ending early. If it does, fix it; if "
    "not, raise kl.coefficient or lower actor.learning_rate. If short answers are wanted, set "
    "goal.answer_words.",
    "repetition": "`rlhf check` shows whether the reward pays for loops. If it does, fix it; if not, set a "
    "lower kl.target.",
    "no_stop": "Raise reward.cutoff_penalty, or generation.max_answer_tokens if longer answers are wanted.",
    "entropy_collapse": "The actor has stopped exploring, as it should once a task is solved. If this one "
    "is not, lower kl.target or set ppo.entropy_bonus.",
    "kl_blowup": "The actor is far from its reference. If its answers have got worse, lower "
    "actor.learning_rate or raise kl.coefficient.",
    "reward_saturation": "Look at the reward with `rlhf check`, and at reward.clip.",
    "dead_reward": "A score that never varies teaches nothing. Try it on a right and a wrong answer. If it "
    "is sound and only never earned, give partial credit or easier prompts.",
    "critic_divergence": "Lower critic.learning_rate.",
    "non_finite": "Use train.dtype bf16 or fp32, lower the learning rates, or check the starting weights.",
    "gibberish": "`rlhf check` shows whether the reward pays for junk. If it does, fix it; if not, raise "
    "kl.coefficient or lower actor.learning_rate.",
    "off_topic": "Add a reward that reads the prompt, or set a lower kl.target. If answers need not depend "
    "on the prompt, set goal.same_answers.",
    "prompt_echo": "`rlhf check` shows whether the reward pays for an echo. If it does, fix it; if not, set "
    "a lower kl.target. If answers are meant to quote the prompt, set guards.warn_only to [prompt_echo].",
    "mode_collapse": "Lower kl.target, or add a reward that reads the prompt. If prompts rightly share an "
    "answer, set goal.same_answers.",
    "reward_hacked": "Change the reward so that this alone earns nothing. If it is wanted, list it in "
    "goal.habits.",
    "reward_overoptimized": "The actor is learning the reward's flaws. The export goes back to the peak: "
    "set a lower kl.target or train.steps, or improve the reward.",
    "guards_oppose_reward": "Little can be learned while they disagree. If such answers are not wanted, "
    "fix the reward.",
    "sampler_mismatch": "The updates are computed for another model than the one that answers. Set "
    "train.fast_path=false or train.dtype=fp32, or keep texts within the model's original context length.",
}
"""What to change. A cause is named only by a detector that has measured it."""
WARNINGS = (
    "reward_prefers_degenerate",
    "reward_collapse",
    "entropy_explosion",
    "no_signal",
    "zero_loss",
    "loss_spike",
    "poor_start",
    "poor_answers",
    "not_learning",
)
"""Further kinds, whose detectors give their own advice."""


def finding(kind: Kind, step: int, seen: str) -> Finding:
    return Finding(kind, step, f"{seen}. {ADVICE[kind]}")
