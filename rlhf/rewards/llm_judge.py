"""A language model that scores answers by a rubric, behind an OpenAI-compatible address."""

import json
import os
from collections.abc import Sequence
from functools import partial
from random import Random
from statistics import fmean
from typing import Any, NamedTuple

import httpx

from rlhf.config.judge import USUAL_KEY_VARIABLE
from rlhf.config.reward import RewardSource
from rlhf.core.errors import InputError, RewardError
from rlhf.data.prompt import Prompt
from rlhf.rewards.endpoint import CAUSES, UNREADABLE, Endpoint, RequestFailed, parse_address
from rlhf.rewards.grades import read_grades
from rlhf.rewards.replies import BadScores
from rlhf.rewards.rubric import Question, Rubric
from rlhf.rewards.source import Context, Failure, Score
from rlhf.rewards.threads import side_by_side

_REQUESTS_AT_ONCE = 8
_TEMPERATURE_TO_ASK_AGAIN = 0.7
_PATH = "/chat/completions"


class Group(NamedTuple):
    prompt: Prompt
    answers: Sequence[str]


class JudgeReward:
    def __init__(self, config: RewardSource, context: Context | None = None) -> None:
        assert config.judge is not None
        self._config, self._retries, self._context = config.judge, config.retries, context or Context()
        self._setting = f"{self._context.section}.judge"
        self._rubric = Rubric(self._config)
        self._endpoint = Endpoint(self._address(), config, self._context, self._key())
        self._may_mean_a_column = "answer" in self._rubric.places - self._rubric.columns

    def reads(self, column: str) -> bool:
        return column in self._rubric.columns

    def score(
        self, prompts: Sequence[Prompt], answers: Sequence[str], answer_tokens: Sequence[list[int]]
    ) -> list[Score]:
        return self.score_groups([Group(p, [answer]) for p, answer in zip(prompts, answers, strict=True)])

    def score_groups(self, groups: Sequence[Group]) -> list[Score]:
        """A score for each answer, group after group. Equal questions are asked once."""
        self._note_a_hidden_column(groups)
        for cause in CAUSES:
            self._context.count(cause, 0)
        questions = [self._questions(group) for group in groups]
        distinct = {
            question: group.prompt
            for group, own in zip(groups, questions, strict=True)
            for question in own
            if isinstance(question, Question)
        }
        calls = [partial(self._ask, question, prompt) for question, prompt in distinct.items()]
        at_once = self._context.concurrency or _REQUESTS_AT_ONCE
        replies = dict(zip(distinct, side_by_side(calls, at_once), strict=True))
        scores: list[Score] = []
        for group, own in zip(groups, questions, strict=True):
            outcomes = [each if isinstance(each, Failure) else replies[each] for each in own]
            scores += [_mean(answer, outcomes) for answer in group.answers]
        return scores

    def _questions(self, group: Group) -> Sequence[Question | Failure]:
        """In a random order and in its reverse, so that every answer has the same mean position."""
        order = sorted(set(group.answers))
        Random(json.dumps([self._context.seed, self._context.steps_done, order])).shuffle(order)
        try:
            return [self._rubric.question(group.prompt, answers) for answers in (order, order[::-1])]
        except RewardError as error:
            return [self._context.fail(error, group.prompt, *order)]

    def _ask(self, question: Question, prompt: Prompt) -> dict[str, float] | Failure:
        """The score of each answer, by its text."""
        answers, replies = question.shown[1:], list[str]()

        def attempt() -> list[float]:
            replies.append(self._endpoint.post(self._request(question, len(replies))))
            return self._read(replies[-1], question)

        try:
            scores = self._endpoint.retrying(attempt, self._retries, pause_if_unreadable=False)
        except RequestFailed as failure:
            error = RewardError(f"The judge {self._endpoint.address} {failure}. {self._fix(failure)}")
            if not failure.cause and not failure.may_be_the_content:
                raise error from None
            return self._context.fail(error, prompt, *answers)
        return dict(zip(answers, scores, strict=True))

    def _request(self, question: Question, unreadable: int) -> dict[str, Any]:
        schema = {"name": "scores", "strict": True, "schema": self._rubric.schema(question)}
        request = {
            "model": self._config.model,
            "messages": [{"role": "user", "content": question.text}],  # some templates have no system role
            "max_tokens": self._config.max_tokens,
            "response_format": {"type": "json_schema", "json_schema": schema},
            "temperature": 0,
        }
        if unreadable:  # at temperature 0 it would say the same again
            request |= {"temperature": _TEMPERATURE_TO_ASK_AGAIN, "seed": unreadable}
        return {name: value for name, value in (request | self._config.options).items() if value is not None}

    def _read(self, reply: str, question: Question) -> list[float]:
        try:
            choice = json.loads(reply)["choices"][0]
            text = choice["message"]["content"] or ""
            shown = self._endpoint.excerpt(text)
        except (ValueError, LookupError, TypeError, AttributeError):
            problem = f"returned {self._endpoint.excerpt(reply)}, which is not a chat completion"
            raise RequestFailed(problem, UNREADABLE) from None
        if choice.get("finish_reason") == "length":  # a score in it may not be the judge's last word
            raise RequestFailed(f"was cut off by {self._setting}.max_tokens: {shown}", UNREADABLE)
        try:
            return read_grades(text, question, self._config.scale)
        except BadScores as problem:
            raise RequestFailed(f"gave {problem}: {shown}", UNREADABLE) from None

    def _fix(self, failure: RequestFailed) -> str:
        section, setting = self._context.section, self._setting
        if failure.cause == UNREADABLE:
            return f"Check {setting}.rubric and {setting}.scale, or use a stronger model."
        if failure.cause:
            return (
                f"Check the server, lower {section}.concurrency, or raise {section}.timeout or "
                f"{section}.retries."
            )
        if failure.status in (401, 403):
            return f"Put its key in the environment variable {self._config.key_variable}."
        if failure.may_be_the_content:
            return f"If it refuses a field, remove that as in {setting}.options: {{response_format: null}}."
        return f"Check {setting}.url and {setting}.model."

    def _address(self) -> httpx.URL:
        url = parse_address(self._config.url, f"{self._setting}.url")
        return url.copy_with(path=(url.path.rstrip("/") or "/v1").removesuffix(_PATH) + _PATH)

    def _key(self) -> str:
        variable = self._config.key_variable
        key = os.environ.get(variable, "").strip()
        if not key and variable != USUAL_KEY_VARIABLE:  # a local server may need no key
            raise InputError(f"{self._setting}.key_variable names {variable}, which is not set. Export it.")
        if not (key.isascii() and key.isprintable()):  # httpx would refuse it, and quote it
            raise InputError(f"The key in {variable} holds a line break or a non-ASCII character. Fix it.")
        return key

    def _note_a_hidden_column(self, groups: Sequence[Group]) -> None:
        if self._may_mean_a_column and any("answer" in group.prompt.columns for group in groups):
            self._may_mean_a_column = False
            self._context.note(
                "In the judge's rubric, {answer} is the actor's answer. The data's is {columns.answer}."
            )


def _mean(answer: str, outcomes: Sequence[dict[str, float] | Failure]) -> Score:
    """One order alone would favour a position, so a failure of either leaves no score."""
    scores = []
    for outcome in outcomes:
        if isinstance(outcome, Failure):
            return outcome
        scores.append(outcome[answer])
    return fmean(scores)
