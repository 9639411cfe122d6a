"""Has a model answer with no help, sampled and greedy, and asks for more only while the verdict is close."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Literal

from rlhf.config import Config
from rlhf.core.findings import Finding
from rlhf.core.streams import Stream
from rlhf.data.order import PromptOrder
from rlhf.data.prompt import Prompt
from rlhf.engine.base import Placed
from rlhf.guards import limits
from rlhf.guards.limits import Verdict
from rlhf.guards.measures import Expected, Survey
from rlhf.judge.description import describe, poor_start_cause
from rlhf.models.room import RUN_ON_TOKENS
from rlhf.rollout.sampler import Rollout, Sampler

Look = Literal["screen", "probe", "admit"]
"""An admission is on held-out prompts, and the others on training prompts. A search screens a state on a few
answers, and then confirms it on new ones by one of the other two."""
_ROUNDS: dict[Look, tuple[float, ...]] = {
    "screen": (0.25,),
    "probe": (0.5, 1),
    "admit": (0.5, 1, 2),
}
"""The answers of each kind after each round, in multiples of `guards.probe_answers`."""
_FEWEST_PROMPTS = 12
"""Sameness cannot be told from a handful, so training prompts fill up a smaller held-out set."""

Surveyed = tuple[Survey, Rollout]


class Judge:
    """Every method is collective."""

    def __init__(
        self, config: Config, sampler: Sampler, train: Sequence[Prompt], held_out: Sequence[Prompt]
    ) -> None:
        self._config, self.sampler = config, sampler
        self._size = sampler.whole_batch(config.guards.probe_answers)
        self._order = PromptOrder(train, config.seed + 1)
        # In the order of an evaluation, which can then take the same answers.
        self._admitting = [held_out[index] for index in range(min(len(held_out), 2 * self._size))]
        fill = max(0, _FEWEST_PROMPTS - len(held_out)) if held_out else 2 * self._size
        self._training_prompts = min(len(train), fill)
        self._admitting += self._order.take(0, self._training_prompts)
        self._references: dict[tuple[Stream, int], Surveyed] = {}
        self._step_of_refusal: int | None = None
        self.held_out_reference: Rollout | None = None
        """The reference's answers in the latest admission."""

    @property
    def reference_rollout(self) -> Rollout:
        """It sets the reward's scale and penalties, so answers that only even out the ranks are left out."""
        count = max(self._config.guards.probe_answers, self.sampler.ranks.size)
        return _first_answers(self._reference(Stream.PROBE, 0, self._size)[1], count)

    def verdict(self, actor: Placed, step: int, look: Look = "admit") -> Verdict:
        """An admission reads the same prompts every time, and a probe new ones at each step."""
        is_admission = look == "admit"
        if not is_admission:
            usual = self._reference(Stream.PROBE, 0, self._size)
            if step == 0 and self._config.reference.model is None:
                return self._judged(usual, usual, step, names_poor_start=True)
        stream = Stream.EVALUATION if is_admission else Stream.PROBE
        first = 0 if is_admission else self._size * (2 * step + 2 + (look == "screen"))
        answered: Surveyed | None = None
        start = 0
        for share in _ROUNDS[look]:
            end = self.sampler.whole_batch(max(start + 1, round(share * self._size)))
            answered = _joined(answered, self.survey(actor, stream, first + start, first + end))
            if is_admission:
                more = self._reference(stream, start, end)
                usual = _joined(usual, more) if start else more
                self.held_out_reference = usual[1]
            verdict, start = self._judged(answered, usual, step, is_admission or step == 0), end
            has_enough = verdict.findings or not is_admission or share >= 1
            # A fault that this step's probe found on other prompts needs no further proof.
            is_second_refusal = is_admission and verdict.findings and step == self._step_of_refusal
            if is_second_refusal or (verdict.is_sure and has_enough):
                break
        if look == "probe":
            self._step_of_refusal = step if verdict.findings else None
        if is_admission and verdict.reading:
            verdict.reading["training_prompts"] = self._training_prompts
        return verdict

    def _judged(self, actor: Surveyed, reference: Surveyed, step: int, names_poor_start: bool) -> Verdict:
        if fault := reference[1].fault or actor[1].fault:
            return Verdict.non_finite(step, fault)
        config, surveys = self._config, (actor[0], reference[0])
        expected = Expected(reference[0].sampled, config.goal, config.kl.target)
        verdict = limits.judge(*surveys, expected, step, config.guards.warn_only)
        if (
            names_poor_start
            and not verdict.findings
            and (faults := limits.inherited_faults(*surveys, expected))
        ):
            cause = poor_start_cause(config, self.sampler.vocabulary.tokenizer)
            verdict.warnings.append(Finding("poor_start", step, f"{', and '.join(faults)}. {cause}"))
        return replace(verdict, reading=describe(*surveys, expected), rollout=actor[1])

    def _reference(self, stream: Stream, start: int, end: int) -> Surveyed:
        if (stream, start) not in self._references:
            self._references[stream, start] = self.survey(self.sampler.reference, stream, start, end)
        return self._references[stream, start]

    def survey(self, model: Placed, stream: Stream, start: int, end: int) -> Surveyed:
        sampler, ranks = self.sampler, self.sampler.ranks
        if stream == Stream.PROBE:
            prompts = unasked = self._order.take(start, end - start)
        else:
            prompts = [self._admitting[index % len(self._admitting)] for index in range(start, end)]
            unasked = self._admitting[start:end]
        answers, greedy = sampler.sampled_and_greedy(model, prompts, stream, start, unasked, RUN_ON_TOKENS)
        others = ranks.share([*prompts[1:], prompts[0]])
        misplaced = [replace(answer, prompt=other) for answer, other in zip(answers, others, strict=True)]
        # In one pass, which computes each prompt once for its own answer and its neighbour's.
        read = sampler.replay_reference(answers + misplaced, sampler.unaided)
        here, there = read[: len(answers)], read[len(answers) :]
        rollout = sampler.gathered(prompts, answers, here, model is not sampler.reference, sampler.unaided)
        gaps = [float((own.logprobs - other.logprobs).sum()) for own, other in zip(here, there, strict=True)]
        relevances = zip(rollout.readings, ranks.join(gaps), strict=True)
        return Survey([replace(reading, relevance=gap) for reading, gap in relevances], greedy), rollout


def _first_answers(rollout: Rollout, count: int) -> Rollout:
    own = sum(row < count for row in rollout.rows)
    return replace(
        rollout,
        prompts=rollout.prompts[:count],
        readings=rollout.readings[:count],
        rows=rollout.rows[:own],
        answers=rollout.answers[:own],
        reference=rollout.reference[:own],
    )


def _joined(first: Surveyed | None, second: Surveyed) -> Surveyed:
    return (first[0] + second[0], first[1].followed_by(second[1])) if first else second
