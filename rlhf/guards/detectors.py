"""Health in, findings out. Every limit is a change from the reference, with room for sampling noise."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from rlhf.config.goal import FEW_WORDS, GoalConfig
from rlhf.core.findings import ADVICE, Finding, Kind
from rlhf.guards.health import Figure, Health

DEFAULT_KL_TARGET = 6.0
SILENT_SHARE = 0.8
"""An actor with more empty answers than this is unhealthy whatever its reference does."""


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
    greedy: bool = False
    """It is seen in greedy answers."""

    @property
    def alarming(self) -> bool:
        """Past the limit, and by more than chance allows from so few answers."""
        return self.severity > max(1.0, 3 * self.error)


def symptoms(
    actor: Health, reference: Health, kl_target: float | None, goal: GoalConfig, unit: str = "content tokens"
) -> Iterator[Symptom]:
    """How far `actor` has gone toward each kind of degeneration. `unit` is that of the lengths."""
    empty = "{:.0%} of answers are empty"
    yield change("eos_collapse", empty, actor.empty, reference.empty, 0.07)
    if actor.empty.mean > SILENT_SHARE:
        seen = _against(empty, actor.empty, reference.empty)
        yield Symptom("eos_collapse", seen, actor.empty.mean / SILENT_SHARE, 0.0)
    markers = "Answers hold {:.1f} tokens of spelled-out end markers"
    limit = reference.marker_tokens.mean + 4
    yield change("eos_collapse", markers, actor.marker_tokens, reference.marker_tokens, limit)
    shortest, longest = goal.answer_words or (math.inf, 0)
    shrunk = f"Answers have shrunk to {{:.1f}} {unit}"
    if shortest < reference.length.mean:
        seen = f"{shrunk.format(actor.length.mean)} (goal: at least {shortest})"
        room = 0.4 * shortest
        yield Symptom("eos_collapse", seen, (shortest - actor.length.mean) / room, actor.length.error / room)
    elif reference.median_length >= FEW_WORDS:
        yield fall("eos_collapse", shrunk, actor.length, reference.length, 0.45)
    if longest < 2 * reference.length.mean:  # longer answers reuse more words
        yield change("repetition", "{:.0%} of words are distinct", actor.distinct, reference.distinct, -0.18)
    yield change("no_stop", "{:.0%} of answers never stop", actor.cutoff, reference.cutoff, 0.4)
    if not goal.allows_sameness(reference.median_length):
        if reference.commonest.mean < 0.25:
            same = "{:.0%} of prompts get one and the same answer"
            yield change("repetition", same, actor.commonest, reference.commonest, 0.5)
        if reference.entropy.mean > 8:
            entropy = "Entropy is {:.2f} nats a token"
            yield fall("entropy_collapse", entropy, _per_token(actor), _per_token(reference), 0.1)
    target = kl_target or DEFAULT_KL_TARGET
    # Six times the target, but a few tokens of gibberish cost less, and a long answer may cost more.
    few_tokens = math.inf if goal.answer_words else 3 * actor.tokens
    kl_limit = max(min(6 * target, few_tokens), 1.5 * target, 0.75 * actor.tokens)
    seen = f"KL is {actor.kl.mean:.1f} nats an answer, against a limit of {kl_limit:.0f}"
    yield Symptom("kl_blowup", seen, actor.kl.mean / kl_limit, actor.kl.error / kl_limit)


def detect(
    actor: Health,
    reference: Health,
    step: int,
    kl_target: float | None = None,
    goal: GoalConfig | None = None,
) -> list[Finding]:
    return findings(list(symptoms(actor, reference, kl_target, goal or GoalConfig())), step)


def overoptimized(peak: float, now: Figure, trained_rise: float, peak_step: int, step: int) -> list[Finding]:
    """`peak` and `now` are gains by the second opinion, and `trained_rise` is since that peak."""
    if not (trained_rise > 0 and peak - now.mean > max(0.3, 2.5 * now.error)):
        return []
    seen = (
        f"Since step {peak_step} the trained reward has risen by {trained_rise:.2f} standard deviations, "
        f"while the gain by eval.reward has fallen from {peak:+.2f} to {now.mean:+.2f}"
    )
    return [finding("reward_overoptimized", step, seen)]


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


def change(kind: Kind, seen: str, actor: Figure, reference: Figure, limit: float) -> Symptom:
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
