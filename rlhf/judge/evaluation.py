"""The actor against the reference on held-out prompts, with no floor."""

import math
from collections import defaultdict
from itertools import takewhile
from statistics import fmean, pstdev
from typing import Any, NamedTuple

from rlhf.core.errors import RewardError
from rlhf.core.estimate import Estimate
from rlhf.core.streams import Stream
from rlhf.data.prompts import PromptSet
from rlhf.engine.base import Placed
from rlhf.guards.measures import summary
from rlhf.guards.reading import AnswerStats
from rlhf.rewards.total import Reward
from rlhf.rollout.answer import Answer
from rlhf.rollout.sampler import Rollout, Sampler

_EXAMPLES = 4


class _Answers(NamedTuple):
    texts: list[str]
    stats: list[AnswerStats]
    own: list[Answer]
    """This rank's share."""


class Evaluator:
    def __init__(self, sampler: Sampler, rewards: list[Reward], prompts: PromptSet, answers: int) -> None:
        """`rewards` holds the trained one, and perhaps a second opinion."""
        self._sampler, self._rewards = sampler, rewards
        self._reference_scores: dict[Reward, list[float]] = {}
        self._reference: _Answers | None = None
        self._held_out = bool(prompts.held_out)
        source = prompts.held_out or prompts.train
        self._prompts = [source[index % len(source)] for index in range(sampler.whole_batch(answers))]

    def evaluate(
        self, actor: Placed, admitted: Rollout | None = None, admitted_reference: Rollout | None = None
    ) -> dict[str, Any]:
        """Answers that an admission of these weights has sampled already are not sampled again."""
        before = self._reference = self._reference or self._answer(
            self._sampler.reference, admitted_reference
        )
        after = self._answer(actor, admitted)
        trained, *others = self._rewards
        report, second = self._compare(trained, before, after), None
        for reward in others:
            try:
                second = self._compare(reward, before, after) | {"error": None}
            except RewardError as error:  # training does not need it, and so goes on
                second = self._summarise([], [], []) | {"error": str(error)}
        report["actor"] |= summary(after.stats)
        report["reference"] |= summary(before.stats)
        changed_first = sorted(range(len(self._prompts)), key=lambda i: after.texts[i] == before.texts[i])
        return report | {
            "held_out": self._held_out,
            "kl": fmean(answer.kl for answer in after.stats),
            "second_opinion": second,
            "examples": [
                {"prompt": self._prompts[i].text, "before": before.texts[i], "after": after.texts[i]}
                for i in changed_first[:_EXAMPLES]
            ],
        }

    def _answer(self, model: Placed, known: Rollout | None) -> _Answers:
        answers, ranks = _Answers([], [], []), self._sampler.ranks.size
        if known and not known.fault:
            pairs = zip(known.prompts, self._prompts, strict=False)
            each = len(list(takewhile(lambda pair: pair[0].tokens == pair[1].tokens, pairs))) // ranks
            answers = _Answers(known.texts[: each * ranks], known.stats[: each * ranks], known.answers[:each])
        if rest := self._prompts[len(answers.texts) :]:
            more = self._sampler.roll_out(model, rest, Stream.EVALUATION, len(answers.texts))
            return _Answers(
                answers.texts + more.texts, answers.stats + more.stats, answers.own + more.answers
            )
        return answers

    def _compare(self, reward: Reward, before: _Answers, after: _Answers) -> dict[str, Any]:
        def scores(answers: _Answers) -> list[float]:
            reward.seed(0)  # the same for both sides, at any step
            return reward.score_answers(answers.own).total

        if reward not in self._reference_scores:
            self._reference_scores[reward] = scores(before)
        pairs = zip(before.own, after.own, strict=True)
        same = self._sampler.ranks.join([old.tokens == new.tokens for old, new in pairs])
        return self._summarise(self._reference_scores[reward], scores(after), same)

    def _summarise(self, old: list[float], new: list[float], same: list[bool]) -> dict[str, Any]:
        """The same answer is a tie, though another batch may round its score another way."""
        scored = [index for index in range(len(new)) if math.isfinite(old[index] + new[index])]
        spread = pstdev(old[index] for index in scored) if scored else math.nan
        reward, reference_reward = (self._estimate(scores, scored) for scores in (new, old))
        change = self._estimate([a - b for a, b in zip(new, old, strict=True)], scored)
        won = [0.5 if tie or a == b else a > b for a, b, tie in zip(new, old, same, strict=True)]
        wins = self._estimate(won, scored)
        return {
            "answers": len(scored),
            "actor": {"reward": reward.mean, "reward_interval": _interval(reward)},
            "reference": {
                "reward": reference_reward.mean,
                "reward_interval": _interval(reference_reward),
                "reward_std": spread,
            },
            "gain": change.mean / spread if spread else math.nan,
            "gain_interval": [end / spread if spread else math.nan for end in _interval(change)],
            "raw_gain": change.mean,
            "raw_gain_interval": _interval(change),
            "win_rate": wins.mean,
        }

    def _estimate(self, values: list[float], rows: list[int]) -> Estimate:
        """Answers to one prompt are not independent, so the error is at least that between prompts."""
        if not rows:
            return Estimate(math.nan, math.nan)
        by_prompt = defaultdict(list)
        for row in rows:
            by_prompt[self._prompts[row].text].append(values[row])
        overall = Estimate.of([values[row] for row in rows])
        between = (
            Estimate.of([fmean(group) for group in by_prompt.values()]).error if len(by_prompt) > 1 else 0.0
        )
        return Estimate(overall.mean, max(overall.error, between))


def _interval(estimate: Estimate) -> list[float]:
    """95%, by the normal approximation."""
    return [estimate.mean - 1.96 * estimate.error, estimate.mean + 1.96 * estimate.error]
