"""The health probe: the actor with no floor, beside the reference on the same prompts."""

from collections.abc import Iterator, Sequence

from rlhf.config import Config
from rlhf.core.streams import Stream
from rlhf.data.order import PromptOrder
from rlhf.data.prompt import Prompt
from rlhf.engine.base import Learner, Placed
from rlhf.guards import detectors
from rlhf.guards.health import AnswerStats
from rlhf.guards.verdict import Verdict, judge
from rlhf.rollout.distribution import Distribution
from rlhf.rollout.sampler import Rollout, Sampler

_MAX_ROUNDS = 4


class Probe:
    def __init__(self, config: Config, sampler: Sampler, prompts: Sequence[Prompt]) -> None:
        self._config, self.sampler = config, sampler
        self._order = PromptOrder(prompts, config.seed + 1)
        self._size = sampler.whole_batch(config.guards.probe_answers)
        self._reference: dict[int, Rollout] = {}

    def sample(self, model: Placed, round_: int, distribution: Distribution | None = None) -> Rollout:
        start = round_ * self._size
        prompts = self._order.take(start, self._size)
        return self.sampler.roll_out(model, prompts, Stream.PROBE, start, distribution)

    def reference(self, round_: int = 0) -> Rollout:
        if round_ not in self._reference:
            self._reference[round_] = self.sample(self.sampler.reference, round_)
        return self._reference[round_]

    def verdict(self, step: int, learners: dict[str, Learner]) -> Verdict:
        for learner in learners.values():
            learner.make_room()
        faults = [
            f"weights in the {owner}'s {name}"
            for owner, learner in learners.items()
            if (name := learner.broken_weight())
        ]
        if not faults:
            verdict = judge(self._rounds(learners["actor"], step, faults), step, self._config.kl.target)
        if faults:
            return Verdict([detectors.finding("non_finite", step, f"Non-finite {faults[0]}")], urgent=True)
        return verdict

    def _rounds(
        self, model: Placed, step: int, faults: list[str]
    ) -> Iterator[tuple[list[AnswerStats], list[AnswerStats]]]:
        untouched = step == 0 and self._config.reference.model is None
        for round_ in range(_MAX_ROUNDS):
            reference = self.reference(round_)
            actor = reference if untouched else self.sample(model, round_)
            faults += filter(None, [actor.fault])
            yield actor.stats, reference.stats
            if faults or untouched:
                return
