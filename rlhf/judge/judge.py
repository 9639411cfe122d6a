"""Would a reader accept this actor's answers? Asks for more of them only while that is in doubt."""

from collections.abc import Iterator, Sequence
from itertools import pairwise

from rlhf.config import Config
from rlhf.core.streams import Stream
from rlhf.data.order import PromptOrder
from rlhf.data.prompt import Prompt
from rlhf.engine.base import Placed
from rlhf.guards.verdict import Verdict
from rlhf.judge.measures import Comparison
from rlhf.judge.reading import Survey
from rlhf.judge.surveying import greedy_readings, survey
from rlhf.rollout.sampler import Rollout, Sampler

_FEWEST_PROMPTS = 64
"""Sameness cannot be told from a handful, so training prompts fill up a smaller held-out set."""

Surveyed = tuple[Survey, Rollout]


class Judge:
    def __init__(
        self, config: Config, sampler: Sampler, train: Sequence[Prompt], held_out: Sequence[Prompt]
    ) -> None:
        self._config, self.sampler = config, sampler
        self._size = sampler.whole_batch(config.guards.probe_answers)
        self._half = sampler.whole_batch(self._size // 2)
        self._warn_only = config.guards.warn_only + ["mode_collapse"] * config.goal.tolerates_sameness
        self._order = PromptOrder(train, config.seed + 1)
        # In the order of an evaluation, which can then take the same answers.
        self._held_out = [held_out[index] for index in range(min(len(held_out), 4 * self._size))]
        fill = _FEWEST_PROMPTS - len(held_out) if held_out else 4 * self._size
        self._held_out += self._order.take(0, min(len(train), fill))
        self._references: dict[tuple[Stream, int], Surveyed] = {}

    @property
    def reference_rollout(self) -> Rollout:
        return self._reference(Stream.PROBE, 0, self._size)[1]

    @property
    def held_out_reference(self) -> Rollout | None:
        """If an admission has asked for it."""
        surveyed = self._references.get((Stream.EVALUATION, 0))
        return surveyed and surveyed[1]

    def probe(self, actor: Placed, step: int, hasty: bool = False) -> Verdict:
        """During a run, on training prompts and random numbers that are new at each step.

        A `hasty` verdict rejects at the first doubt, for a search that has other weights to try.
        """
        usual, rollout = self._reference(Stream.PROBE, 0, self._size)
        if rollout.fault:
            return Verdict.non_finite(step, rollout.fault)
        if step == 0 and self._config.reference.model is None:
            return self._verdict(usual, usual, [rollout], step)
        start = self._fresh_from(step)
        ends = [start + count for count in (0, self._half, 2 * self._half, 2 * self._half + self._size)]
        for end, answered, rollouts in self._answer(actor, Stream.PROBE, ends):
            if end == ends[-1]:  # most probes end sooner, and need no new answers from the reference
                usual += self._reference(Stream.PROBE, ends[-2], end)[0]
            verdict = self._verdict(answered, usual, rollouts, step)
            if verdict.is_sure(margin=0.5) or (hasty and not verdict.verified):
                break
        return verdict

    def glance(self, actor: Placed, step: int) -> bool:
        """Whether a few greedy answers are plainly spoiled. It costs a fraction of a probe."""
        usual = self._reference(Stream.PROBE, 0, self._size)[0]
        prompts = self._order.take(self._fresh_from(step), max(self._size // 4, 8))
        both = self._compare(Survey(usual.sampled, greedy_readings(self.sampler, actor, prompts)), usual)
        return Verdict.of(both.symptoms(), step, self._warn_only).past_limit

    def admit(self, actor: Placed, step: int, hasty: bool = False) -> Verdict:
        """For an export, on held-out prompts. The same weights are always verified, or always not.

        The exception is a `hasty` verdict, which may also reject them on a first few answers.
        """
        enough = 2 * self._size
        ends = [0, *[self._half] * hasty, enough, 2 * enough]
        reference = self._reference(Stream.EVALUATION, 0, enough)[0]
        for end, answered, rollouts in self._answer(actor, Stream.EVALUATION, ends):
            if end > enough:
                reference += self._reference(Stream.EVALUATION, enough, end)[0]
            verdict = self._verdict(answered, reference, rollouts, step)
            if end < enough:
                if verdict.findings or verdict.past_limit:
                    break
            elif verdict.is_sure(margin=2) or (hasty and not verdict.verified):
                break
        return verdict

    def _fresh_from(self, step: int) -> int:
        return 3 * self._size * (step + 1)

    def _survey(self, model: Placed, stream: Stream, start: int, end: int) -> Surveyed:
        if stream == Stream.PROBE:
            prompts = self._order.take(start, end - start)
        else:
            prompts = [self._held_out[index % len(self._held_out)] for index in range(start, end)]
        return survey(self.sampler, model, prompts, stream, start)

    def _answer(
        self, actor: Placed, stream: Stream, ends: list[int]
    ) -> Iterator[tuple[int, Survey, list[Rollout]]]:
        """All the answers so far, at each of the ends."""
        answered, rollouts = Survey(), list[Rollout]()
        for start, end in pairwise(ends):
            more, rollout = self._survey(actor, stream, start, end)
            answered, rollouts = answered + more, [*rollouts, rollout]
            yield end, answered, rollouts

    def _reference(self, stream: Stream, start: int, end: int) -> Surveyed:
        if (stream, start) not in self._references:
            if stream == Stream.PROBE:  # an earlier step's fresh prompts do not come again
                lasting = [key for key in self._references if key[0] != Stream.PROBE or not key[1]]
                self._references = {key: self._references[key] for key in lasting}
            self._references[stream, start] = self._survey(self.sampler.reference, stream, start, end)
        return self._references[stream, start]

    def _verdict(self, actor: Survey, reference: Survey, rollouts: list[Rollout], step: int) -> Verdict:
        if fault := rollouts[-1].fault:
            return Verdict.non_finite(step, fault)
        both = self._compare(actor, reference)
        reading = {
            "answers": len(actor.sampled),
            "actor": both.actor.summary() | {"kl": both.actor.health.kl.mean},
            "reference": both.reference.summary(),
            "worst": both.worst_answers(),
        }
        return Verdict.of(both.symptoms(), step, self._warn_only, reading, rollouts)

    def _compare(self, actor: Survey, reference: Survey) -> Comparison:
        return Comparison(actor, reference, self._config.goal, self._config.kl.target)
