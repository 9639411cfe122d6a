"""Would a reader accept this actor's answers? Asks for more of them only while that is in doubt."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from rlhf.config import Config
from rlhf.core.streams import Stream
from rlhf.data.order import PromptOrder
from rlhf.data.prompt import Prompt
from rlhf.engine.base import Placed
from rlhf.guards.verdict import Verdict
from rlhf.judge.measures import Comparison
from rlhf.judge.reading import Survey
from rlhf.judge.surveying import greedy_readings, survey
from rlhf.rollout.answer import Answer
from rlhf.rollout.sampler import Rollout, Sampler

_FEWEST_PROMPTS = 64
"""Sameness cannot be told from a handful, so training prompts fill up a smaller held-out set."""


@dataclass(frozen=True)
class _Round:
    prompts: list[Prompt]
    stream: Stream
    start: int
    paired: bool = True
    """The reference answers the same prompts, with the same random numbers."""


class Judge:
    def __init__(
        self, config: Config, sampler: Sampler, train: Sequence[Prompt], held_out: Sequence[Prompt]
    ) -> None:
        self._config, self.sampler = config, sampler
        self._size = sampler.whole_batch(config.guards.probe_answers)
        self._warn_only = config.guards.warn_only + ["mode_collapse"] * config.goal.tolerates_sameness
        self._order = PromptOrder(train, config.seed + 1)
        self._held_out = PromptOrder(held_out, config.seed).take(0, min(len(held_out), 4 * self._size))
        if held_out is not train:
            self._held_out += self._order.take(0, min(len(train), _FEWEST_PROMPTS - len(held_out)))
        self._references: dict[tuple[Stream, int], tuple[Survey, Rollout]] = {}
        self._first = _Round(self._order.take(0, self._size), Stream.PROBE, 0)

    @property
    def reference_rollout(self) -> Rollout:
        return self._reference(self._first)[1]

    def probe(self, actor: Placed, step: int, hasty: bool = False) -> Verdict:
        """During a run, on training prompts and random numbers that are new at each step.

        A `hasty` verdict rejects at the first doubt, for a search that has other weights to try.
        """
        usual, rollout = self._reference(self._first)
        if rollout.fault:
            return Verdict.non_finite(step, rollout.fault)
        if step == 0 and self._config.reference.model is None:
            return self._verdict(self._compare(usual, usual), step, rollout.answers)
        # Most probes end with the first round, which is small and needs no new answers from the reference.
        start, half = 3 * self._size * (step + 1), self.sampler.whole_batch(self._size // 2)
        spans = ((start, half, False), (start + half, half, False), (start + 2 * half, self._size, True))
        rounds = [
            _Round(self._order.take(first, size), Stream.PROBE, first, paired)
            for first, size, paired in spans
        ]
        for verdict in self._verdicts(actor, step, rounds, usual):
            if verdict.is_sure(margin=0.5) or (hasty and not verdict.verified):
                break
        return verdict

    def glance(self, actor: Placed, step: int) -> bool:
        """Whether a few greedy answers are plainly spoiled. It costs a fraction of a probe."""
        usual = self._reference(self._first)[0]
        prompts = self._order.take(3 * self._size * (step + 1), max(self._size // 4, 8))
        both = self._compare(Survey(usual.sampled, greedy_readings(self.sampler, actor, prompts)), usual)
        return Verdict.of(both.symptoms(), step, self._warn_only).past_limit

    def admit(self, actor: Placed, step: int, hasty: bool = False) -> Verdict:
        """For an export, on held-out prompts. The same weights always get the same verdict."""
        size, prompts = self._size, self._held_out
        spans = (range(size), range(size, 2 * size), range(2 * size, 4 * size))
        rounds = [
            _Round([prompts[i % len(prompts)] for i in span], Stream.EVALUATION, span.start) for span in spans
        ]
        for number, verdict in enumerate(self._verdicts(actor, step, rounds, Survey())):
            may_end = number > 0 or verdict.findings
            if (may_end and verdict.is_sure(margin=2)) or (hasty and verdict.past_limit):
                break
        return verdict

    def _verdicts(
        self, model: Placed, step: int, rounds: list[_Round], reference: Survey
    ) -> Iterator[Verdict]:
        """One after each round, on all the answers so far."""
        actor, answers = Survey(), list[Answer]()
        for round_ in rounds:
            more, rollout = survey(self.sampler, model, round_.prompts, round_.stream, round_.start)
            if rollout.fault:
                yield Verdict.non_finite(step, rollout.fault)
                return
            actor, answers = actor + more, answers + rollout.answers
            if round_.paired:
                reference += self._reference(round_)[0]
            yield self._verdict(self._compare(actor, reference), step, answers)

    def _reference(self, round_: _Round) -> tuple[Survey, Rollout]:
        key = round_.stream, round_.start
        if key not in self._references:
            if round_.stream == Stream.PROBE:  # an earlier step's fresh prompts do not come again
                self._references = {
                    old: kept
                    for old, kept in self._references.items()
                    if old[0] != Stream.PROBE or not old[1]
                }
            self._references[key] = survey(self.sampler, self.sampler.reference, round_.prompts, *key)
        return self._references[key]

    def _compare(self, actor: Survey, reference: Survey) -> Comparison:
        return Comparison(actor, reference, self._config.goal, self._config.kl.target)

    def _verdict(self, both: Comparison, step: int, answers: list[Answer]) -> Verdict:
        reading = {
            "answers": len(both.actor.survey.sampled),
            "actor": both.actor.summary() | {"kl": both.actor.health.kl.mean},
            "reference": both.reference.summary(),
            "worst": both.worst_answers(),
        }
        return Verdict.of(both.symptoms(), step, self._warn_only, reading, answers)
