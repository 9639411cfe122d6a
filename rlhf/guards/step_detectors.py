"""What the training steps themselves give away, with no answers sampled for the purpose."""

import math

from rlhf.core.findings import Finding
from rlhf.guards.detectors import Symptom, fall, finding, findings
from rlhf.guards.health import Figure, Health
from rlhf.guards.history import History

CRITIC_LOSS_LIMIT = 200.0
"""Returns are in σ, so this is a value that is off by 20σ."""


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
    actor, floor = Health.of(history.answers), history.now.floor
    reference = history.now.reference
    eager = actor.extra_early_end
    seen = f"The actor is {eager.mean:.0%} likelier than the reference to end below the floor of {floor}"
    found = [Symptom("eos_collapse", seen, eager.mean / 0.25, eager.error / 0.25)]
    if floor and reference.length.mean > floor + 1:
        past, usual = (Figure(h.length.mean - floor, h.length.error) for h in (actor, reference))
        found.append(fall("eos_collapse", "Answers end {:.1f} tokens past the floor", past, usual, 0.25))
    return findings(found, step)


def constant_reward(history: History, step: int) -> list[Finding]:
    signals = history.signals
    if len(signals) < 32 or not math.isclose(min(signals), max(signals), abs_tol=1e-6):
        return []
    return [finding("reward_saturation", step, f"The last {len(signals)} answers all got the same reward")]
