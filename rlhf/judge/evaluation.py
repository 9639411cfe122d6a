"""Has the actor and the reference answer held-out prompts, with no floor, and scores their answers."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from itertools import takewhile
from statistics import fmean
from typing import Any, NamedTuple

from rlhf.config.goal import GoalConfig
from rlhf.core.errors import RewardError
from rlhf.core.streams import Stream
from rlhf.data.prompt import Prompt, plain_text
from rlhf.data.prompts import PromptSet
from rlhf.engine.base import Placed
from rlhf.guards.measures import summary
from rlhf.guards.reading import AnswerStats
from rlhf.habits.account import Account, account
from rlhf.habits.pricing import WHOLE, Pricing
from rlhf.habits.traits import Text
from rlhf.judge.figures import Paired, Side, compare, examples, extremes
from rlhf.rewards.total import Reward, Scores
from rlhf.rollout.answer import Answer
from rlhf.rollout.sampler import Rollout, Sampler


class _Answers(NamedTuple):
    texts: list[str]
    stats: list[AnswerStats]
    own: list[Answer]
    """This rank's share."""


class Evaluated(NamedTuple):
    report: dict[str, Any]
    answers: Paired
    """With their scores by the trained reward."""


class Evaluator:
    def __init__(
        self,
        sampler: Sampler,
        rewards: list[Reward],
        prompts: PromptSet,
        answers: int,
        samples: int | None = None,
        is_greedy: bool = False,
    ) -> None:
        """`rewards` holds the trained one, and perhaps a second opinion.

        With `samples`, `answers` counts prompts, and each is answered that often.
        """
        self._sampler, self._rewards, self._is_greedy = sampler, rewards, is_greedy
        settings = sampler.unaided.settings.model_copy(update={"temperature": 0.0} if is_greedy else {})
        self._distribution = replace(sampler.unaided, settings=settings)
        self._reference_scores: dict[Reward, Scores] = {}
        self._reference: _Answers | None = None
        self._held_out = bool(prompts.held_out)
        source: Sequence[Prompt] = prompts.held_out or prompts.train
        asked = min(answers, len(source))
        count = sampler.whole_batch(asked * samples if samples else answers)
        self._prompts = [source[index % (asked if samples else len(source))] for index in range(count)]

    def evaluate(
        self, actor: Placed, admitted: Rollout | None = None, admitted_reference: Rollout | None = None
    ) -> Evaluated:
        """Answers that an admission of these weights has sampled already are not sampled again."""
        before = self._reference = self._reference or self._answer(
            self._sampler.reference, admitted_reference
        )
        after = self._answer(actor, admitted)
        trained, *others = self._rewards
        paired = self._scored(trained, before, after)
        report, second = compare(paired), None
        for reward in others:
            try:
                second = compare(self._scored(reward, before, after)) | {"error": None}
            except RewardError as error:  # training does not need it, and so goes on
                second = compare(Paired.of_nothing()) | {"error": str(error)}
        report["actor"] |= summary(after.stats)
        report["reference"] |= summary(before.stats)
        report |= {
            "held_out": self._held_out,
            "kl": fmean(answer.kl for answer in after.stats),
            "second_opinion": second,
            "examples": examples(paired),
            "extremes": extremes(paired),
        }
        return Evaluated(report, paired)

    def habits(self, paired: Paired, goal: GoalConfig, step: int, note: Callable[[str], None]) -> Account:
        """It needs the reward again, but not the models."""
        reward, vocabulary = self._rewards[0], self._sampler.vocabulary

        def by_name(scores: Scores) -> dict[str, list[float]]:
            parts = scores.sources.items() if len(scores.sources) > 1 else ()
            return {WHOLE: scores.total} | {n: [reward.weights[n] * s for s in own] for n, own in parts}

        def score(rows: list[int], texts: list[str]) -> dict[str, list[float]]:
            reward.seed(0)
            return by_name(reward.score_texts([paired.prompts[i] for i in rows], texts, vocabulary.tokenizer))

        before, after = ([Text.of(text, vocabulary.markers) for text in side.texts] for side in paired.sides)
        prompts = [plain_text(prompt.conversation()) for prompt in paired.prompts]
        pricing = Pricing(
            prompts, before, after, (by_name(paired.before.scores), by_name(paired.after.scores)), score
        )
        try:
            return account(prompts, before, after, goal, pricing, step)
        except RewardError as error:
            note(f"What the habits buy is not known, since the reward failed on an edited answer. {error}")
            return account(prompts, before, after, goal)

    def _answer(self, model: Placed, known: Rollout | None) -> _Answers:
        answers, ranks = _Answers([], [], []), self._sampler.ranks.size
        if known and not known.fault and not self._is_greedy:
            pairs = zip(known.prompts, self._prompts, strict=False)
            each = len(list(takewhile(lambda pair: pair[0].tokens == pair[1].tokens, pairs))) // ranks
            answers = _Answers(known.texts[: each * ranks], known.stats[: each * ranks], known.answers[:each])
        if rest := self._prompts[len(answers.texts) :]:
            more = self._sampler.roll_out(
                model, rest, Stream.EVALUATION, len(answers.texts), self._distribution
            )
            return _Answers(
                answers.texts + more.texts, answers.stats + more.stats, answers.own + more.answers
            )
        return answers

    def _scored(self, reward: Reward, before: _Answers, after: _Answers) -> Paired:
        def scores(answers: _Answers) -> Scores:
            reward.seed(0)  # the same for both sides, at any step
            return reward.score_answers(answers.own)

        if reward not in self._reference_scores:
            self._reference_scores[reward] = scores(before)
        pairs = zip(before.own, after.own, strict=True)
        same = self._sampler.ranks.join([old.tokens == new.tokens for old, new in pairs])
        old, new = Side(before.texts, self._reference_scores[reward]), Side(after.texts, scores(after))
        return Paired(self._prompts, old, new, same)
