"""What a finished run exported and gained, in a few sentences."""

from collections.abc import Callable
from typing import Any

from rlhf.guards.limits import ONLY_REPORTED
from rlhf.habits.habit import Habit
from rlhf.loop.snapshots import Admitted
from rlhf.loop.task import Evaluation

_CAUSES = {
    "guards_oppose_reward": "the guards held back the answers that the reward likes best",
    "reward_overoptimized": "the second opinion only fell",
    "reward_saturation": "nearly all answers got the same reward",
    "no_signal": "the answers to a prompt nearly always got the same reward",
    "not_learning": "its policy hardly moved (not_learning)",
    "dead_reward": "the reward, or a part of it, did not vary (dead_reward)",
}
_FAR_KL = 1.0
"""Nats an answer: enough for a gain of over 1σ, had the policy moved the right way."""


def describe_export(lead: str, chosen: Admitted, is_hacked: bool) -> str:
    """Weights with a fault that a reader would see are not called healthy, even if they were admitted."""
    faults = [found for found in chosen.verdict.warnings if found.kind not in ONLY_REPORTED]
    parts = [f"{lead}/ holds the {'' if faults or is_hacked else 'healthy '}{chosen.snapshot}."]
    for found in faults:
        if found.kind in ("poor_start", "poor_answers"):
            parts.append(f"Its answers are not sound ({found.kind}): {found.message}")
        else:
            parts.append(f"It has a fault that the settings let pass ({found.kind}). {found.message}")
    if (chosen.verdict.reading or {}).get("training_prompts"):
        parts.append("Too few prompts are held out, so it was judged on training prompts too.")
    return " ".join(parts)


def describe_gain(
    evaluation: Evaluation | None,
    has_warned: Callable[[str], bool],
    lost_steps: bool,
    habits: list[dict[str, Any]],
) -> str:
    if evaluation is None:
        return "Its gain was not measured: `rlhf eval` does that."
    if evaluation.gain is None or evaluation.has_learned:
        return evaluation.statement
    causes = [cause for kind, cause in _CAUSES.items() if has_warned(kind)]
    if lost_steps and has_warned("reward_prefers_degenerate"):
        causes.append("its steps were undone, and its reward pays more for junk than for real answers")
    elif lost_steps:
        causes.append("its steps were skipped, or undone for the faults in events.jsonl")
    if evaluation.gain.interval[1] < 0:
        causes.append("it did worse than the starting model")
    why = f": {causes[0]}." if causes else f". {_advice(evaluation)}"
    unsure = " that these answers can show" * (evaluation.gain.mean > 0)
    if habits:
        change = f"But it has changed: it is {Habit.from_json(habits[0])}."
        return f"{evaluation.statement} It gained nothing{unsure}{why} {change}"
    return f"{evaluation.statement} It learned nothing{unsure}{why}"


def _advice(evaluation: Evaluation) -> str:
    """A higher rate is for a policy that has not got far. One that has wandered needs less noise."""
    if (kl := evaluation.row.get("kl", 0.0)) > _FAR_KL:
        return (
            f"It did move, by a KL of {kl:.1f} nats an answer, so a larger train.batch_size or a lower "
            "learning rate may help."
        )
    return "More steps or a higher learning rate may help."
