"""A reward behind HTTP, in OpenRLHF's remote-reward protocol."""

import json
import math
from collections.abc import Sequence
from functools import partial
from typing import Any

from rlhf.config.reward import RewardSource
from rlhf.core.errors import RewardError
from rlhf.data.encoder import spelled
from rlhf.data.prompt import Prompt
from rlhf.rewards.bisection import CallFailed, after_failure
from rlhf.rewards.endpoint import UNREADABLE, Endpoint, RequestFailed, parse_address
from rlhf.rewards.replies import BadScores, as_scores
from rlhf.rewards.source import Batch, Context, Score

LABEL_COLUMNS = ("label", "labels", "answer", "solution", "ground_truth")


class _OneQueryOnly(Exception):
    """OpenRLHF sends one query a request, so a service written for it may answer any batch with a scalar."""


class ServiceReward:
    def __init__(self, config: RewardSource, context: Context | None = None) -> None:
        assert config.url is not None
        self._config, self._context = config, context or Context()
        self._endpoint = Endpoint(parse_address(config.url, "reward.url"), config, self._context)
        self._name = f"The reward service {self._endpoint.address}"
        self._one_query_only = False
        self._tokenizer = None
        if config.convention == "openrlhf":
            assert self._context.actor_tokenizer is not None
            self._tokenizer = self._context.actor_tokenizer()
        self._hint = ""

    def score(
        self, prompts: Sequence[Prompt], answers: Sequence[str], answer_tokens: Sequence[list[int]]
    ) -> list[Score]:
        batch = Batch(prompts, answers, answer_tokens)
        if self._config.convention == "auto" and not self._hint and any(p.messages for p in prompts):
            self._hint = " If it expects the chat template in its query, set reward.convention: openrlhf."
            self._context.note(f"{self._name} gets plain text.{self._hint}")
        if answers and not self._one_query_only:
            try:
                return self._score(batch)
            except _OneQueryOnly:
                self._one_query_only = True
        return [self._score(batch.rows(row, row + 1))[0] for row in range(len(answers))]

    def reads(self, column: str) -> bool:
        return column in LABEL_COLUMNS

    def _score(self, batch: Batch) -> list[Score]:
        try:
            return [*self._request(batch, self._config.retries)]
        except CallFailed as error:
            if self._context.skips or len(batch.answers) == 1:
                return after_failure(error, partial(self._request, retries=0), batch, self._context)
            # A service that is in trouble is sent nothing more, unless the user has asked for that.
            way_out = f"If it fails on some answers only, {self._context.section}.on_error: skip finds them."
            raise RewardError(f"{error} {way_out}") from None

    def _request(self, batch: Batch, retries: int) -> list[float | None]:
        rows = [self._row(*each) for each in zip(*batch, strict=True)]
        request = {key: [row[key] for row in rows] for key in rows[0]}
        try:
            return self._endpoint.retrying(
                lambda: self._read(self._endpoint.post(request), len(rows)), retries
            )
        except RequestFailed as failure:
            fix = "Check reward.url, its path and its credentials."
            if failure.cause:
                fix = "Check the service, or raise reward.timeout or reward.retries."
            kind = CallFailed if failure.may_be_the_content else RewardError
            raise kind(f"{self._name} {failure}. {fix}{self._hint}") from None

    def _row(self, prompt: Prompt, answer: str, tokens: list[int]) -> dict[str, Any]:
        if self._tokenizer is None:
            return {"query": prompt.text + answer, "prompts": prompt.text, "labels": _label(prompt)}
        query, asked = (spelled(self._tokenizer, ids) for ids in (prompt.tokens + tokens, prompt.tokens))
        return {"query": query, "prompts": asked, "labels": _label(prompt)}

    def _read(self, reply: str, count: int) -> list[float | None]:
        try:
            rewards = json.loads(reply)["rewards"]
        except (ValueError, LookupError, TypeError):
            problem = f'returned {self._endpoint.excerpt(reply)}, not JSON that holds "rewards"'
            raise RequestFailed(problem, UNREADABLE) from None
        if isinstance(rewards, int | float):
            if count > 1:
                raise _OneQueryOnly
            rewards = [rewards]
        try:
            scores = as_scores(rewards, count)
        except BadScores as bad:
            raise RequestFailed(f"returned {self._endpoint.without_secrets(str(bad))}", UNREADABLE) from None
        for position, score in enumerate(scores, start=1):
            if score is None or not math.isfinite(score):
                raise RequestFailed(f"returned {json.dumps(score)} for answer {position}", UNREADABLE)
        return scores


def _label(prompt: Prompt) -> Any:
    return next((prompt.columns[name] for name in LABEL_COLUMNS if prompt.columns.get(name) is not None), "")
