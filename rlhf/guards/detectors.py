"""What the training steps themselves give away, with no answers sampled for the purpose."""

import math
from collections.abc import Callable
from dataclasses import replace
from statistics import median, mode
from typing import Any, Literal

from rlhf.config import Config
from rlhf.core.estimate import Estimate
from rlhf.core.findings import ADVICE, Finding, finding
from rlhf.guards.history import History

Detector = Callable[[History, int], list[Finding]]
"""From the latest steps, and the number of the last."""
Effect = Literal["warn", "probe", "rollback", "stop"]

CRITIC_LOSS_LIMIT = 200.0
"""Returns are in σ, so this is a value that is off by 20σ."""
_LEAST_MEAN_WEIGHT = 0.5
_SPARSE_ONE_IN = 64
SHORT_IS_WANTED = "If short answers are wanted, set goal.answer_words, as in [1, 5]"
_REPEATS_ARE_WANTED = "If repeats are wanted, set guards.warn_only to [repetition]"


def lasting_faults(history: History, step: int) -> list[Finding]:
    faults = history.faults
    if not faults[-1] or (sum(faults[-3:]) < 3 and sum(faults) < 10):
        return []
    seen = f"Non-finite {history.now.fault}, in {sum(faults)} of the last {len(faults)} steps"
    return [finding("non_finite", step, seen)]


def diverging_critic(history: History, step: int) -> list[Finding]:
    losses = history.critic_losses
    if len(losses) < 5 or min(losses[-5:]) < CRITIC_LOSS_LIMIT:
        return []
    return [finding("critic_divergence", step, f"The critic's loss has stayed high, now {losses[-1]:.3g}")]


def leaning_on_floor(history: History, step: int) -> list[Finding]:
    """Answers sampled with a floor show that they would have ended sooner without it."""
    eager = Estimate.of(
        [answer.stats.early_end - answer.stats.reference_early_end for answer in history.answers]
    )
    if eager.mean <= max(0.25, 3 * eager.error):
        return []
    seen = f"The actor is {eager.mean:.0%} likelier than the reference to end below the floor"
    return [finding("eos_collapse", step, seen)]


def constant_reward(history: History, step: int) -> list[Finding]:
    signals = history.signals
    if len(signals) < 32:
        return []
    usual, scores = median(signals), [score for score, _ in history.ranked[-len(signals) :]] or signals
    others = [signal for signal in signals if not math.isclose(signal, usual, abs_tol=1e-6)]
    if median(scores) == 0 and min(scores) >= 0:
        # A model that is right once in 15 can learn, and often goes 32 answers with one success.
        if len(signals) < _SPARSE_ONE_IN or len(others) > len(signals) // _SPARSE_ONE_IN:
            return []
        seen = (
            f"{len(signals) - len(others)} of the last {len(signals)} answers got a reward of 0. "
            "The reward is too sparse to learn from: give partial credit, start with easier prompts, "
            "or raise train.batch_size"
        )
    elif not others:
        seen = f"The last {len(signals)} answers all got the same reward: it is flat, or the task is solved"
    else:
        return []
    return [finding("reward_saturation", step, seen)]


def opposed_reward(history: History, step: int) -> list[Finding]:
    """The answers that the reward likes best are those that the floor stretches or the guards rank last."""
    ranked = sorted(history.ranked, key=lambda pair: -pair[0])
    if len(ranked) < 24:
        return []
    best = [
        fault for score, fault in ranked[: max(4, len(ranked) // 12)] if score > ranked[len(ranked) // 2][0]
    ]
    held, elsewhere = list(filter(None, best)), sum(bool(fault) for _, fault in ranked[len(ranked) // 2 :])
    if len(held) < max(3, 0.6 * len(best)) or elsewhere > len(ranked) / 4:
        return []
    why, way_out = (
        ("short", SHORT_IS_WANTED) if mode(held) == "eos_collapse" else ("repetitive", _REPEATS_ARE_WANTED)
    )
    seen = f"The guards held back {len(held)} of the reward's {len(best)} recent favourites as too {why}"
    return [finding("guards_oppose_reward", step, f"{seen}. {way_out}")]


def never_scored(history: History, step: int) -> list[Finding]:
    if history.unscored_steps < 25:
        return []
    seen = f"The reward has not given one finite score in {history.unscored_steps} steps. Fix it."
    return [Finding("non_finite", step, seen)]


def has_lost_its_weight(row: dict[str, Any]) -> bool:
    """Unbounded importance weights have a mean of 1. What is missing is where the sampler seldom goes."""
    return bool(row.get("importance_weight", 1) < _LEAST_MEAN_WEIGHT)


def lasting_mismatch(history: History, step: int) -> list[Finding]:
    recent = history.mismatches
    if not recent[-1] or (sum(recent[-3:]) < 3 and sum(recent) < 5):
        return []
    if has_lost_its_weight(history.now.row):
        seen = (
            f"The answers' importance weights have a mean of {history.now.row['importance_weight']:.2g}, not "
            "1: what samples is too far from the actor to teach it. Lower actor.learning_rate, or set "
            "train.steps_ahead=0."
        )
        return [Finding("sampler_mismatch", step, seen)]
    seen = (
        f"Sampling and training log-probabilities differ by {history.now.row['logprob_mismatch']:.2g}, "
        f"as in {sum(recent)} of the last {len(recent)} steps"
    )
    return [finding("sampler_mismatch", step, seen)]


def going_nowhere(history: History, step: int) -> list[Finding]:
    return history.now.stalls


DETECTORS: dict[Detector, Effect] = {lasting_faults: "rollback"}
"""For every task. A supervised step has no answers, and only `loss` and `grad_norm` in its row."""
RL_DETECTORS: dict[Detector, Effect] = {
    never_scored: "stop",
    lasting_mismatch: "stop",
    diverging_critic: "rollback",
    leaning_on_floor: "probe",
    constant_reward: "warn",
    opposed_reward: "warn",
    going_nowhere: "warn",
}


def overoptimized(
    peak: float, now: Estimate, trained_rise: float, peak_step: int, step: int
) -> list[Finding]:
    """`peak` and `now` are gains by the second opinion, and `trained_rise` is since that peak."""
    if not (trained_rise > 0 and peak - now.mean > max(0.3, 2.5 * now.error)):
        return []
    seen = (
        f"Since step {peak_step} the trained reward has risen by {trained_rise:.2f} standard deviations, "
        f"while the gain by eval.reward has fallen from {peak:+.2f} to {now.mean:+.2f}"
    )
    return [finding("reward_overoptimized", step, seen)]


def unfit_from_the_start(config: Config, findings: list[Finding]) -> list[Finding]:
    """The judge's findings before step 1, for which no reward is to blame."""
    cause = (
        f"No step has been taken yet: the starting model '{config.actor.model}' answers like this. Check "
        "actor.model and reference.model, and that the prompts are in the format it was fine-tuned on."
    )
    if config.task != "rl":
        cause = "No step has been taken yet, so the starting model is at fault. Check it, and train.dtype."
    return [replace(f, message=f.message.removesuffix(ADVICE.get(f.kind, "")) + cause) for f in findings]
