"""A reward behind HTTP, in OpenRLHF's remote-reward protocol."""

import json
import math
import re
from collections.abc import Sequence
from time import monotonic, sleep
from typing import Any
from weakref import finalize

import httpx

from rlhf.config.reward import RewardSource
from rlhf.config.sharing import without_credentials
from rlhf.core.errors import InputError, RewardError, first_line
from rlhf.data.encoder import spelled
from rlhf.data.prompt import Prompt
from rlhf.rewards.replies import BadScores, as_scores
from rlhf.rewards.source import Context

LABEL_COLUMNS = ("label", "labels", "answer", "solution", "ground_truth")
FIRST_PAUSE_SECONDS = 1.0
LONGEST_PAUSE_SECONDS = 30.0
_TRANSIENT_CLIENT_ERRORS = (408, 425, 429)


class _FailedAttempt(Exception):
    """Worth another try. The message completes the sentence 'The service ...'."""

    def __init__(self, problem: str, retry_after: float = 0.0) -> None:
        super().__init__(problem)
        self.retry_after = retry_after


class _OneQueryOnly(Exception):
    """OpenRLHF sends one query a request, so a service written for it may answer any batch with a scalar."""


class ServiceReward:
    def __init__(self, config: RewardSource, context: Context | None = None) -> None:
        assert config.url is not None
        url = _parse(config.url)
        self._config = config
        self._url = url.copy_with(userinfo=b"")  # httpx logs each address it asks
        self._address = without_credentials(str(self._url))
        self._secrets = [url.password or url.username, *url.params.values()]
        self._one_query_only = False
        self._context = context or Context()
        self._tokenizer = None
        if config.convention == "openrlhf":
            assert self._context.actor_tokenizer is not None
            self._tokenizer = self._context.actor_tokenizer()
        self._hint = ""
        self._client = httpx.Client(
            auth=(url.username, url.password) if url.userinfo else None,
            timeout=config.timeout,
            follow_redirects=True,
            trust_env=url.host not in ("localhost", "127.0.0.1", "::1"),  # a proxy cannot reach this machine
        )
        finalize(self, self._client.close)

    def score(
        self, prompts: Sequence[Prompt], answers: Sequence[str], answer_tokens: Sequence[list[int]]
    ) -> list[float | None]:
        rows = [self._row(*each) for each in zip(prompts, answers, answer_tokens, strict=True)]
        if self._config.convention == "auto" and not self._hint and any(p.messages for p in prompts):
            self._hint = " If it expects the chat template in its query, set reward.convention: openrlhf."
            self._context.note(f"The reward service {self._address} gets plain text.{self._hint}")
        if rows and not self._one_query_only:
            try:
                return self._request(rows)
            except _OneQueryOnly:
                self._one_query_only = True
        return [self._request([row])[0] for row in rows]

    def reads(self, column: str) -> bool:
        return column in LABEL_COLUMNS

    def _row(self, prompt: Prompt, answer: str, tokens: list[int]) -> dict[str, Any]:
        if self._tokenizer is None:
            return {"query": prompt.text + answer, "prompts": prompt.text, "labels": _label(prompt)}
        query, asked = (spelled(self._tokenizer, ids) for ids in (prompt.tokens + tokens, prompt.tokens))
        return {"query": query, "prompts": asked, "labels": _label(prompt)}

    def _request(self, rows: list[dict[str, Any]]) -> list[float | None]:
        request = {key: [row[key] for row in rows] for key in rows[0]}
        body = json.dumps(request, default=str)
        attempts, pause = 0, FIRST_PAUSE_SECONDS
        while True:
            attempts += 1
            try:
                return self._read_scores(self._post(body), len(rows))
            except _FailedAttempt as failure:
                if attempts > self._config.retries:
                    raise RewardError(
                        f"The reward service {self._address} {failure}. Gave up after {attempts} attempt(s). "
                        f"Check the service, or raise reward.timeout or reward.retries.{self._hint}"
                    ) from None
                sleep(min(max(pause, failure.retry_after), LONGEST_PAUSE_SECONDS))
                pause *= 2

    def _post(self, body: str) -> str:
        deadline = monotonic() + self._config.timeout
        headers = {"Content-Type": "application/json"}
        reply = ""
        try:
            with self._client.stream("POST", self._url, content=body, headers=headers) as response:
                for part in response.iter_text():
                    reply += part
                    if monotonic() > deadline:  # httpx times each read, so a trickle would never end
                        raise httpx.ReadTimeout("deadline")
        except httpx.TimeoutException:
            raise _FailedAttempt(f"did not reply within {self._config.timeout:g} s") from None
        except httpx.HTTPError as error:
            raise _FailedAttempt(f"could not be reached: {self._excerpt(first_line(error))}") from None
        if response.is_success:
            return reply
        problem = (
            f"replied with HTTP {response.status_code}: {self._excerpt(reply or response.reason_phrase)}"
        )
        if response.is_server_error or response.status_code in _TRANSIENT_CLIENT_ERRORS:
            retry_after = response.headers.get("Retry-After", "")
            raise _FailedAttempt(problem, float(retry_after) if retry_after.isdecimal() else 0.0)
        raise RewardError(
            f"The reward service {self._address} {problem}. Check reward.url, its path and its credentials."
            f"{self._hint}"
        )

    def _read_scores(self, reply: str, count: int) -> list[float | None]:
        try:
            rewards = json.loads(reply)["rewards"]
        except (ValueError, LookupError, TypeError):
            raise _FailedAttempt(f'returned {self._excerpt(reply)}, not JSON that holds "rewards"') from None
        if isinstance(rewards, int | float):
            if count > 1:
                raise _OneQueryOnly
            rewards = [rewards]
        try:
            scores = as_scores(rewards, count)
        except BadScores as problem:
            raise _FailedAttempt(f"returned {self._hide_secrets(str(problem))}") from None
        for position, score in enumerate(scores, start=1):
            if score is None or not math.isfinite(score):
                raise _FailedAttempt(f"returned {json.dumps(score)} for answer {position}")
        return scores

    def _excerpt(self, text: str) -> str:
        return repr(" ".join(self._hide_secrets(text).split())[:200])

    def _hide_secrets(self, text: str) -> str:
        """An error page often repeats the address it was asked for."""
        for secret in filter(None, [self._url.query.decode(), *self._secrets]):
            text = re.sub(rf"(?<!\w){re.escape(secret)}(?!\w)", "***", text)
        return text


def _parse(address: str) -> httpx.URL:
    try:
        url = httpx.URL(address)
        if url.host and (url.port or 0) < 2**16:
            return url
    except (httpx.InvalidURL, UnicodeError):
        pass
    raise InputError(
        "reward.url is not a valid address. Write it as http://HOST:PORT/PATH, "
        "with any special characters in a password percent-encoded."
    )


def _label(prompt: Prompt) -> Any:
    return next((prompt.columns[name] for name in LABEL_COLUMNS if prompt.columns.get(name) is not None), "")
