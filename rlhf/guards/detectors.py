"""Health in, findings out. Every limit is a change from the reference, with room for sampling noise."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from rlhf.core.findings import Finding, Kind
from rlhf.guards.health import Figure, Health

DEFAULT_KL_TARGET = 6.0
SILENT_SHARE = 0.8
"""An actor with more empty answers than this is unhealthy whatever its reference does."""
_FEW_WORDS = 4
"""A reference whose median answer is shorter has a task with short answers: length says nothing."""

ADVICE: dict[Kind, str] = {
    "eos_collapse": "The reward probably pays for ending early (`rlhf check` shows it), or the learning "
    "rate is too high. Fix the reward, raise kl.coefficient or lower actor.learning_rate.",
    "repetition": "The actor has probably found a phrase that the reward overpays. Fix the reward, "
    "or lower kl.target.",
    "no_stop": "The reward probably pays for length. Raise reward.cutoff_penalty, or "
    "generation.max_answer_tokens if longer answers are wanted.",
    "entropy_collapse": "The actor has stopped exploring, probably from too weak a KL penalty. "
    "Lower kl.target or set ppo.entropy_bonus.",
    "kl_blowup": "The learning rate is probably too high, or the KL penalty too weak. "
    "Lower actor.learning_rate or raise kl.coefficient.",
    "reward_saturation": "There is nothing to learn from: the task is solved, the reward is broken, or "
    "reward.clip cuts every score. Look at the reward with `rlhf check`.",
    "critic_divergence": "The critic's learning rate is probably too high. Lower critic.learning_rate.",
    "non_finite": "The likely cause is overflow in 16-bit arithmetic, too high a learning rate or "
    "damaged weights. Use train.dtype bf16 or fp32, or lower the learning rates.",
}


def finding(kind: Kind, step: int, seen: str) -> Finding:
    return Finding(kind, step, f"{seen}. {ADVICE[kind]}")


@dataclass(frozen=True)
class Symptom:
    kind: Kind
    seen: str
    severity: float
    """0 is the reference and 1 is the limit."""
    error: float
    """The standard error of `severity`."""

    @property
    def alarming(self) -> bool:
        """Past the limit, and by more than chance allows from so few answers."""
        return self.severity > max(1.0, 3 * self.error)


def symptoms(actor: Health, reference: Health, kl_target: float | None = None) -> list[Symptom]:
    """How far `actor` has gone toward each kind of degeneration."""
    empty = "{:.0%} of answers are empty"
    found = [
        _change("eos_collapse", empty, actor.empty, reference.empty, 0.08),
        _change(
            "eos_collapse",
            "Answers hold {:.1f} tokens of spelled-out end markers",
            actor.marker_tokens,
            reference.marker_tokens,
            reference.marker_tokens.mean + 4,
        ),
        _change("repetition", "{:.0%} of words are distinct", actor.distinct, reference.distinct, -0.18),
        _change("no_stop", "{:.0%} of answers never stop", actor.cutoff, reference.cutoff, 0.4),
    ]
    if actor.empty.mean > SILENT_SHARE:
        seen = _against(empty, actor.empty, reference.empty)
        found.append(Symptom("eos_collapse", seen, actor.empty.mean / SILENT_SHARE, 0.0))
    if reference.median_length >= _FEW_WORDS:
        shrunk = "Answers have shrunk to {:.1f} content tokens"
        found.append(fall("eos_collapse", shrunk, actor.length, reference.length, 0.4))
        if reference.commonest.mean < 0.25:
            same = "{:.0%} of prompts get one and the same answer"
            found.append(_change("repetition", same, actor.commonest, reference.commonest, 0.5))
    if reference.entropy.mean > 8:
        entropy = "Entropy is {:.2f} nats a token"
        found.append(fall("entropy_collapse", entropy, _per_token(actor), _per_token(reference), 0.1))
    target = kl_target or DEFAULT_KL_TARGET
    # Six times the target, but a few tokens of gibberish cost less, and a long answer may cost more.
    kl_limit = max(min(6 * target, 3 * actor.tokens), 1.5 * target, 0.75 * actor.tokens)
    seen = f"KL is {actor.kl.mean:.1f} nats an answer, against a limit of {kl_limit:.0f}"
    return [*found, Symptom("kl_blowup", seen, actor.kl.mean / kl_limit, actor.kl.error / kl_limit)]


def detect(actor: Health, reference: Health, step: int, kl_target: float | None = None) -> list[Finding]:
    return findings(symptoms(actor, reference, kl_target), step)


def findings(found: Sequence[Symptom], step: int) -> list[Finding]:
    """The worst alarming symptom of each kind, worst first."""
    worst: dict[Kind, Symptom] = {}
    for symptom in sorted(found, key=lambda symptom: -symptom.severity):
        if symptom.alarming:
            worst.setdefault(symptom.kind, symptom)
    return [finding(symptom.kind, step, symptom.seen) for symptom in worst.values()]


def _against(seen: str, actor: Figure, reference: Figure) -> str:
    number = seen[seen.index("{") : seen.index("}") + 1]
    return f"{seen.format(actor.mean)} (reference: {number.format(reference.mean)})"


def _change(kind: Kind, seen: str, actor: Figure, reference: Figure, limit: float) -> Symptom:
    error = math.hypot(actor.error, reference.error) / abs(limit)
    return Symptom(kind, _against(seen, actor, reference), (actor.mean - reference.mean) / limit, error)


def fall(kind: Kind, seen: str, actor: Figure, reference: Figure, to_share: float) -> Symptom:
    ratio = actor.mean / reference.mean
    error = math.hypot(actor.error, ratio * reference.error) / reference.mean
    return Symptom(
        kind, _against(seen, actor, reference), (1 - ratio) / (1 - to_share), error / (1 - to_share)
    )


def _per_token(health: Health) -> Figure:
    return Figure(health.entropy.mean / health.tokens, health.entropy.error / health.tokens)
