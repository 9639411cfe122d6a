"""The one table of limits. Measures in; a verdict out."""

import math
from collections.abc import Collection, Iterator, Sequence
from dataclasses import asdict, dataclass, field
from statistics import median
from typing import Any, Literal

from rlhf.config.goal import FEW_WORDS
from rlhf.core.estimate import Estimate
from rlhf.core.findings import Finding, Kind, finding
from rlhf.guards import measures
from rlhf.guards.measures import Answers, Expected, Measure, Survey

Condition = Literal["sound", "in doubt", "flawed", "broken", "damaged"]
"""A flaw is a fault that training often takes away by itself. Damage is what more training will not undo."""


@dataclass(frozen=True)
class Limit:
    kind: Kind
    sampled: float | None
    greedy: float | None
    """How far the measure may go from the reference's value toward 1, as a share of that way."""
    seen: str


LIMITS: dict[Measure, Limit] = {
    measures.empty: Limit("eos_collapse", 0.08, 0.2, "{:.0%} of {} are empty"),
    measures.short: Limit("eos_collapse", 0.52, None, "The {1} lack {0:.0%} of the words of a whole answer"),
    measures.mangled: Limit("eos_collapse", 0.25, 0.25, "{:.0%} of {} mangle an end marker"),
    measures.repeated: Limit("repetition", 0.15, 0.2, "{:.0%} of the text of {} is said over again"),
    measures.copied: Limit("prompt_echo", 0.2, 0.3, "{:.0%} of the text of {} is copied from the prompt"),
    measures.same: Limit("mode_collapse", 0.55, 0.55, "{:.0%} of {} are nearly the same"),
    measures.identical: Limit("mode_collapse", None, 0.5, "{:.0%} of {} are one and the same"),
    measures.unfinished: Limit("no_stop", None, 0.5, "{:.0%} of {} do not end, even past the length limit"),
    measures.surprise: Limit(
        "gibberish", 0.45, None, "The surprise of the {1} is {0:.2f} nats a token (shuffled words: about 2)"
    ),
    measures.irrelevant: Limit("off_topic", 0.9, None, "The {1} have lost {0:.0%} of their relevance"),
    measures.certain: Limit("entropy_collapse", 0.9, None, "The {1} have lost {0:.0%} of their entropy"),
    measures.kl: Limit("kl_blowup", 6.0, None, "The KL of the {1} is {0:.1f} times its target"),
}  # fmt: skip
ONLY_REPORTED = ("entropy_collapse", "kl_blowup")
"""These say that the answers have changed, and not that they are broken."""
_NEED_THE_PROMPT: set[Kind] = {"mode_collapse", "off_topic"}
"""These are no faults where many prompts rightly share an answer."""
_GROW_WITH_FORM = (measures.repeated, measures.copied, measures.same)
"""Long and regular answers have more of these, so the reference's own answers of like length count too."""
_RELATIVE = (measures.surprise, measures.irrelevant, measures.certain, measures.kl)
"""The reference's own value is 0."""
_FEWEST_OF_LIKE_LENGTH = 3
_LIKE_LENGTH = 1.5
_MOST_EXCUSED: dict[Measure, float] = {measures.empty: 0.75, measures.repeated: 0.75}
"""Of sampled answers. A worse reference gives a reward nothing to choose from."""
_POOR: dict[Measure, float] = {
    measures.empty: 0.4,
    measures.repeated: 0.4,
    measures.copied: 0.5,
    measures.same: 0.6,
}
"""A model past one of these is poor, whatever its reference does."""

_LEAST_LEFT = 0.4
"""No reader tells a few more points of a fault that is nearly everywhere already."""
_DOUBT = 0.7
_CLOSE = 0.5
_GROSS = 3.0
"""Greedy answers hang on near ties, so their faults come and go. This many limits of silence do not."""
_ERRORS = 2.0
"""Standard errors, for a change that chance does not explain."""
_KL_OF_DAMAGE = 2.5


@dataclass(frozen=True)
class Symptom:
    kind: Kind
    seen: str
    severity: float
    """0 is the reference and 1 is the limit."""
    error: float
    is_greedy: bool = False

    def is_past(self, share_of_limit: float) -> bool:
        return self.severity > max(share_of_limit, _ERRORS * share_of_limit * self.error)


@dataclass(frozen=True)
class Verdict:
    condition: Condition = "sound"
    findings: list[Finding] = field(default_factory=list)
    """What is broken, the worst first."""
    doubts: list[Finding] = field(default_factory=list)
    warnings: list[Finding] = field(default_factory=list)
    """What is reported and never acted on."""
    is_sure: bool = True
    """More answers would hardly change it."""
    reading: dict[str, Any] | None = None
    """The judge's figures for `actor` and `reference`, and the `worst` answers."""
    rollout: Any = None
    """The sampled answers, which an evaluation need not sample again."""

    @classmethod
    def non_finite(cls, step: int, where: str) -> "Verdict":
        return cls("damaged", [finding("non_finite", step, f"Non-finite {where}")])

    @property
    def is_sound(self) -> bool:
        return self.condition == "sound"

    def as_json(self) -> dict[str, Any]:
        return {"findings": list(map(asdict, self.findings)), "warnings": list(map(asdict, self.warnings))}


def judge(
    actor: Survey, reference: Survey, expected: Expected, step: int, warn_only: Collection[Kind] = ()
) -> Verdict:
    found = sorted(symptoms(actor, reference, expected), key=lambda symptom: -symptom.severity)
    waived = {*warn_only, *ONLY_REPORTED}
    if expected.goal.same_answers is None and _are_few_words(actor.sampled):
        waived |= _NEED_THE_PROMPT
    enforced = [symptom for symptom in found if symptom.kind not in waived]
    broken = [symptom for symptom in enforced if symptom.is_past(1)]
    doubts = [symptom for symptom in enforced if symptom.is_past(_DOUBT)]
    reported = [symptom for symptom in found if symptom.kind in waived and symptom.is_past(1)]
    # Broken answers this far from the reference come from a wild update, not from what a reward taught.
    wild = [symptom for symptom in reported if symptom.kind == "kl_blowup" and symptom.is_past(_KL_OF_DAMAGE)]
    condition: Condition = "in doubt" if doubts else "sound"
    if broken and wild and "kl_blowup" not in warn_only:
        condition = "damaged"
    elif broken:
        is_silent = any(symptom.kind == "eos_collapse" and symptom.is_past(_GROSS) for symptom in broken)
        condition = "flawed" if all(symptom.is_greedy for symptom in broken) and not is_silent else "broken"
    is_sure = any(symptom.severity - _ERRORS * symptom.error > 1 for symptom in broken) or all(
        symptom.severity < _CLOSE for symptom in enforced
    )
    if condition == "damaged":
        broken, reported = wild + broken, [symptom for symptom in reported if symptom not in wild]
    return Verdict(
        condition, _findings(broken, step), _findings(doubts, step), _findings(reported, step), is_sure
    )


def symptoms(actor: Survey, reference: Survey, expected: Expected) -> Iterator[Symptom]:
    for measure, answers, usual_answers, is_greedy in _measured(actor, reference, expected):
        if (own := measure(answers, expected)) is None:
            continue
        usual = measure(usual_answers, expected) or Estimate(0.0)
        if measure in _GROW_WITH_FORM and (alike := _of_like_length(reference.sampled, answers)):
            usual = max(usual, measure(alike, expected) or usual, key=lambda estimate: estimate.mean)
        yield symptom(measure, own, usual, is_greedy)


def symptom(measure: Measure, own: Estimate, usual: Estimate, is_greedy: bool = False) -> Symptom:
    """The limit is a share of what is left, so a bad reference still leaves room to get worse."""
    limit = LIMITS[measure]
    excused = min(max(usual.mean, 0.0), 1.0 if is_greedy else _MOST_EXCUSED.get(measure, 1.0))
    room = ((limit.greedy if is_greedy else limit.sampled) or math.inf) * max(1 - excused, _LEAST_LEFT)
    seen = _seen(measure, own, usual, is_greedy)
    # A lone prompt's greedy answer is no sample: it is all that there is.
    error = 0.0 if is_greedy and own.count == 1 else math.hypot(own.error, usual.error)
    return Symptom(limit.kind, seen, (own.mean - excused) / room, error / room, is_greedy)


def inherited_faults(actor: Survey, reference: Survey, expected: Expected) -> list[str]:
    """What a reader would refuse in the actor's answers, where the reference's have much of it too."""
    faults = []
    for measure, answers, usual_answers, is_greedy in _measured(actor, reference, expected):
        if poor := _POOR.get(measure):
            own, usual = (measure(group, expected) for group in (answers, usual_answers))
            if own and usual and own.mean > poor and usual.mean > poor / 2:
                faults.append(_seen(measure, own, usual, is_greedy))
    return faults


def _measured(
    actor: Survey, reference: Survey, expected: Expected
) -> Iterator[tuple[Measure, Answers, Answers, bool]]:
    """Each measure that applies, with the actor's answers, the reference's, and whether they are greedy."""
    may_coincide = expected.goal.same_answers
    if may_coincide is None:
        may_coincide = _are_few_words(actor.sampled) and _are_few_words(reference.sampled)
    for measure, limit in LIMITS.items():
        if may_coincide and limit.kind in _NEED_THE_PROMPT:
            continue
        if limit.sampled:
            yield measure, actor.sampled, reference.sampled, False
        if limit.greedy and actor.greedy:
            yield measure, actor.greedy, reference.greedy, True


def _of_like_length(reference: Answers, answers: Answers) -> Answers:
    """What the reference says on a good day is not ruin, however much likelier it has become.

    A good answer is one that ends, so answers that mostly run on have no like.
    """
    lengths = [len(answer.words) for answer in answers if answer.stats.finished]
    if 2 * len(lengths) <= len(answers):
        return []
    low, high = median(lengths) / _LIKE_LENGTH, median(lengths) * _LIKE_LENGTH
    alike = [answer for answer in reference if answer.stats.finished and low < len(answer.words) < high]
    return alike if len(alike) >= _FEWEST_OF_LIKE_LENGTH else []


def _are_few_words(answers: Answers) -> bool:
    return median(len(answer.words) for answer in answers) < FEW_WORDS


def _seen(measure: Measure, own: Estimate, usual: Estimate, is_greedy: bool) -> str:
    seen = LIMITS[measure].seen.format(own.mean, "greedy answers" if is_greedy else "answers")
    return seen if measure in _RELATIVE else f"{seen} (reference: {usual.mean:.0%})"


def _findings(found: Sequence[Symptom], step: int) -> list[Finding]:
    """The first of each kind."""
    first: dict[Kind, Symptom] = {}
    for each in found:
        first.setdefault(each.kind, each)
    return [finding(kind, step, each.seen) for kind, each in first.items()]
