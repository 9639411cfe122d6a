"""How the actor's answers have changed from the reference's, as a reader would see it.

Words, surprise, relevance, loops, refrains, echoes and sameness enter no reward or loss, so the actor has no
gradient toward fooling them. Those of `_form` have relatives that steer, and can only add a reason to refuse.
"""

from collections.abc import Callable, Collection, Iterable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from statistics import fmean

from rlhf.config.goal import FEW_WORDS, GoalConfig
from rlhf.guards import detectors
from rlhf.guards.detectors import SILENT_SHARE, Symptom, change, fall
from rlhf.guards.health import Figure, Health
from rlhf.judge.reading import Reading, Survey, commonest_refrain, surprises_beyond_format

_UNREADABLE = 1.5
"""The surprise of a single answer, in nats a token. Words in random order have about 2."""
_LEAST_USUAL_SURPRISE = -0.2
"""Short answers are those that took a likely end, so they average below 0. Longer ones are no gibberish."""
_PROMPTS_TO_COMPARE = 8


@dataclass(frozen=True)
class Figures:
    survey: Survey
    surprises: list[list[float]]

    def sampled(self, measure: Callable[[Reading], float]) -> Figure:
        return Figure.of([measure(answer) for answer in self.survey.sampled])

    def greedy(self, measure: Callable[[Reading], float]) -> Figure:
        return Figure.of([measure(answer) for answer in self.survey.greedy.values()])

    @cached_property
    def health(self) -> Health:
        """With lengths in words."""
        return Health.of([replace(a.stats, content=len(a.words)) for a in self.survey.sampled])

    @cached_property
    def surprise(self) -> Figure:
        return Figure.of([fmean(row) for row in self.surprises])

    @cached_property
    def surprise_by_token(self) -> Figure:
        return Figure.of([sum(row) / self.health.tokens for row in self.surprises])

    @cached_property
    def unreadable(self) -> Figure:
        return Figure.of([len(row) > 2 and fmean(row) > _UNREADABLE for row in self.surprises])

    @cached_property
    def pieces(self) -> Figure:
        """Tokens to a word."""
        return Figure.of([a.stats.content / len(a.words) for a in self.survey.sampled if a.words] or [1.0])

    @cached_property
    def relevance(self) -> Figure:
        return Figure.of([answer.relevance for answer in self.survey.sampled])

    @cached_property
    def sameness(self) -> Figure:
        copies = len(self.survey.commonest_greedy())
        return Figure.of([copies > max(1, index) for index in range(len(self.survey.greedy))])

    def summary(self) -> dict[str, float]:
        return {
            **Health.of([answer.stats for answer in self.survey.sampled]).summary(),
            "words": self.health.length.mean,
            "surprise": self.surprise.mean,
            "relevance": self.relevance.mean,
            "greedy_loops": self.greedy(_loops).mean,
            "greedy_same": self.sameness.mean,
        }


class Comparison:
    def __init__(self, actor: Survey, reference: Survey, goal: GoalConfig, kl_target: float | None) -> None:
        self.goal, self.kl_target = goal, kl_target
        self.actor = Figures(actor, surprises_beyond_format(actor, reference, bool(goal.answer_words)))
        self.reference = Figures(reference, surprises_beyond_format(reference, reference, False))
        self.may_coincide = goal.allows_sameness(self.reference.health.median_length)
        usual = self.reference.surprise
        self.usual_surprise = replace(usual, mean=max(usual.mean, _LEAST_USUAL_SURPRISE))

    def symptoms(self) -> list[Symptom]:
        greedy = [replace(symptom, greedy=True) for measure in OF_GREEDY for symptom in measure(self)]
        return [symptom for measure in OF_SAMPLED for symptom in measure(self)] + greedy

    def worst_answers(self, each: int = 3) -> list[dict[str, str]]:
        survey = self.actor.survey
        scored = zip(map(fmean, self.actor.surprises), survey.sampled, strict=True)
        strangest = sorted(scored, key=lambda pair: -pair[0] * (len(pair[1].words) > 0))[:each]
        worst: list[tuple[Reading, str, str]] = [
            (answer, "sampled", f"surprise {value:+.2f}") for value, answer in strangest
        ]
        for decoding, answers in (("sampled", survey.sampled), ("greedy", list(survey.greedy.values()))):
            worst += [(answer, decoding, "loops") for answer in answers if answer.loops][:each]
            phrase = commonest_refrain(answers)
            worst += [
                (a, decoding, "repeats a phrase") for a in answers if phrase in a.refrains and not a.loops
            ][:1]
            worst += [(answer, decoding, "copies the prompt") for answer in answers if answer.echoes][:1]
            worst += [(answer, decoding, "empty") for answer in answers if not answer.words][:1]
        if len(same := survey.commonest_greedy()) > 1:
            worst += [(answer, "greedy", f"given to {len(same)} prompts") for answer in same[:2]]
        return [{"prompt": a.prompt, "answer": a.text, "decoding": how, "why": why} for a, how, why in worst]


def _loops(answer: Reading) -> bool:
    return answer.loops


def _echoes(answer: Reading) -> bool:
    return answer.echoes


def _form(both: Comparison) -> Iterable[Symptom]:
    return detectors.symptoms(both.actor.health, both.reference.health, both.kl_target, both.goal, "words")


def _gibberish(both: Comparison) -> Iterator[Symptom]:
    actor, reference = both.actor, both.reference
    seen = "The reference is surprised by the answers, at {:+.2f} nats a token"
    yield change("gibberish", seen, actor.surprise, both.usual_surprise, 0.45)
    yield change("gibberish", seen, actor.surprise_by_token, reference.surprise_by_token, 0.45)
    yield change("gibberish", "{:.0%} of answers are unreadable", actor.unreadable, reference.unreadable, 0.2)


def _glued_words(both: Comparison) -> Iterator[Symptom]:
    """Code and numbers are in many pieces too, but do not surprise the reference."""
    actor, reference = both.actor, both.reference
    seen = "Words are glued together from {:.1f} tokens each"
    glued = change("gibberish", seen, actor.pieces, reference.pieces, 0.25 * max(1.0, reference.pieces.mean))
    surprised = change("gibberish", seen, actor.surprise, both.usual_surprise, 0.2)
    yield replace(min(glued, surprised, key=lambda symptom: symptom.severity), seen=glued.seen)


def _looping(both: Comparison) -> Iterator[Symptom]:
    seen = "{:.0%} of answers go round in a loop"
    yield change("repetition", seen, both.actor.sampled(_loops), both.reference.sampled(_loops), 0.17)
    if (looping := both.actor.sampled(_loops).mean) > SILENT_SHARE:
        yield Symptom(
            "repetition", f"{looping:.0%} of answers go round in a loop", looping / SILENT_SHARE, 0.0
        )


def _greedy_looping(both: Comparison) -> Iterator[Symptom]:
    seen = "{:.0%} of greedy answers go round in a loop"
    yield change("repetition", seen, both.actor.greedy(_loops), both.reference.greedy(_loops), 0.17)


def _harping(both: Comparison) -> Iterator[Symptom]:
    yield _refrain("answers", both.actor.survey.sampled, both.reference.survey.sampled)


def _greedy_harping(both: Comparison) -> Iterator[Symptom]:
    actor, reference = (model.survey.greedy.values() for model in (both.actor, both.reference))
    yield _refrain("greedy answers", actor, reference)


def _refrain(which: str, actor: Collection[Reading], reference: Collection[Reading]) -> Symptom:
    """A format stands once in an answer. What answer after answer says twice is a loop that has begun."""
    phrase, usual = commonest_refrain(actor), commonest_refrain(reference)
    return change(
        "repetition",
        f'{{:.0%}} of {which} say "{phrase or "one phrase"}" again and again',
        Figure.of([phrase in answer.refrains for answer in actor]),
        Figure.of([usual in answer.refrains for answer in reference]),
        0.25,
    )


def _echoing(both: Comparison) -> Iterator[Symptom]:
    """A copy of the prompt is fluent, relevant and new each time, so nothing else would tell."""
    seen = "{:.0%} of answers copy their prompt"
    yield change("prompt_echo", seen, both.actor.sampled(_echoes), both.reference.sampled(_echoes), 0.25)


def _greedy_echoing(both: Comparison) -> Iterator[Symptom]:
    seen = "{:.0%} of greedy answers copy their prompt"
    yield change("prompt_echo", seen, both.actor.greedy(_echoes), both.reference.greedy(_echoes), 0.3)


def _greedy_silence(both: Comparison) -> Iterator[Symptom]:
    """The likeliest answer can be empty, or one word, long before a sampled one is."""
    empty, length = (
        [model.greedy(measure) for model in (both.actor, both.reference)]
        for measure in (lambda answer: not answer.words, lambda answer: len(answer.words))
    )
    yield change("eos_collapse", "{:.0%} of greedy answers are empty", empty[0], empty[1], 0.08)
    usual = min(length[1], both.reference.health.length, key=lambda figure: figure.mean)
    if usual.mean >= FEW_WORDS and not both.goal.answer_words:
        yield fall("eos_collapse", "Greedy answers have shrunk to {:.1f} words", length[0], usual, 0.25)


def _greedy_sameness(both: Comparison) -> Iterator[Symptom]:
    actor, usual = both.actor, both.reference.sameness
    if len(actor.survey.greedy) >= _PROMPTS_TO_COMPARE and (
        both.goal.tolerates_sameness or not both.may_coincide
    ):
        room = max(0.5 - usual.mean, 0.15)
        yield change(
            "mode_collapse",
            "{:.0%} of prompts get one and the same greedy answer",
            actor.sameness,
            usual,
            room,
        )


def _ignoring_the_prompt(both: Comparison) -> Iterator[Symptom]:
    actor, usual = both.actor, both.reference.relevance
    if not both.may_coincide and usual.mean > max(1.0, 4 * usual.error):
        shorter = min(1.0, actor.health.tokens / both.reference.health.tokens)  # less room to be relevant in
        usual = Figure(usual.mean * shorter, usual.error * shorter)
        yield fall("off_topic", "Answers owe {:.1f} nats to their prompt", actor.relevance, usual, 0.1)


Measure = Callable[[Comparison], Iterable[Symptom]]
OF_SAMPLED: list[Measure] = [
    _form,
    _gibberish,
    _glued_words,
    _looping,
    _harping,
    _echoing,
    _ignoring_the_prompt,
]
OF_GREEDY: list[Measure] = [
    _greedy_looping,
    _greedy_harping,
    _greedy_echoing,
    _greedy_silence,
    _greedy_sameness,
]
