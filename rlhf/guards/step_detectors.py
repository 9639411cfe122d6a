"""What the training steps themselves give away, with no answers sampled for the purpose."""

import math
from statistics import median, mode

from rlhf.core.findings import Finding
from rlhf.guards.detectors import Symptom, fall, finding, findings
from rlhf.guards.health import Figure, Health
from rlhf.guards.history import History

CRITIC_LOSS_LIMIT = 200.0
"""Returns are in σ, so this is a value that is off by 20σ."""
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
    if (reference := history.now.reference) is None:
        return []
    actor, floor = Health.of(history.answers), history.now.floor
    eager = actor.extra_early_end
    seen = f"The actor is {eager.mean:.0%} likelier than the reference to end below the floor of {floor}"
    found = [Symptom("eos_collapse", seen, eager.mean / 0.25, eager.error / 0.25)]
    if floor and reference.length.mean > floor + 1:
        past, usual = (Figure(h.length.mean - floor, h.length.error) for h in (actor, reference))
        found.append(fall("eos_collapse", "Answers end {:.1f} tokens past the floor", past, usual, 0.25))
    return findings(found, step)


def constant_reward(history: History, step: int) -> list[Finding]:
    signals = history.signals
    if len(signals) < 32:
        return []
    usual, scores = median(signals), [score for score, _ in history.ranked] or signals
    others = [signal for signal in signals if not math.isclose(signal, usual, abs_tol=1e-6)]
    if len(others) <= len(signals) // 32 and median(scores) == 0 and min(scores) >= 0:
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


def lasting_mismatch(history: History, step: int) -> list[Finding]:
    recent = history.mismatches
    if not recent[-1] or (sum(recent[-3:]) < 3 and sum(recent) < 5):
        return []
    seen = (
        f"Sampling and training log-probabilities differ by {history.now.row['logprob_mismatch']:.2g}, "
        f"as in {sum(recent)} of the last {len(recent)} steps"
    )
    return [finding("sampler_mismatch", step, seen)]
