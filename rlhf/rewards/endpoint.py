"""POSTs JSON to a reward's address, tries again after a failure, and keeps secrets out of what it says."""

import json
import re
from collections.abc import Callable
from contextlib import suppress
from email.utils import parsedate_to_datetime
from time import monotonic, sleep, time
from typing import Any, TypeVar
from weakref import finalize

import httpx

from rlhf.config.reward import RewardSource
from rlhf.config.sharing import without_credentials
from rlhf.core.errors import InputError, first_line
from rlhf.rewards.source import Context

T = TypeVar("T")

FIRST_PAUSE_SECONDS = 1.0
LONGEST_PAUSE_SECONDS = 30.0
RATE_LIMITS, TIMEOUTS, SERVER_ERRORS, UNREADABLE = CAUSES = (
    "rate_limits",
    "timeouts",
    "server_errors",
    "unreadable_replies",
)
_TRANSIENT_CLIENT_ERRORS = {408: TIMEOUTS, 425: RATE_LIMITS, 429: RATE_LIMITS}
_ABOUT_THE_CONTENT = (400, 413, 422, 500)


class RequestFailed(Exception):
    """The message completes the sentence 'The service ...'."""

    def __init__(self, problem: str, cause: str | None, status: int = 0, retry_after: float = 0.0) -> None:
        super().__init__(problem)
        self.cause, self.status, self.retry_after = cause, status, retry_after
        """A refusal has no cause, and is not worth another try."""

    @property
    def may_be_the_content(self) -> bool:
        return self.cause == UNREADABLE or self.status in _ABOUT_THE_CONTENT


class Endpoint:
    def __init__(self, url: httpx.URL, config: RewardSource, context: Context, key: str = "") -> None:
        self._url = url.copy_with(userinfo=b"")  # httpx logs each address it asks
        self.address = without_credentials(str(self._url))
        self._timeout, self._context, self._key = config.timeout, context, key
        self._secrets = [self._url.query.decode(), url.password or url.username, *url.params.values()]
        self._client = httpx.Client(
            auth=(url.username, url.password) if url.userinfo else None,
            headers={"Content-Type": "application/json"}
            | ({"Authorization": f"Bearer {key}"} if key else {}),
            timeout=config.timeout,
            limits=httpx.Limits(max_connections=None),
            follow_redirects=True,
            trust_env=url.host not in ("localhost", "127.0.0.1", "::1"),  # a proxy cannot reach this machine
        )
        finalize(self, self._client.close)

    def retrying(self, attempt: Callable[[], T], retries: int, pause_if_unreadable: bool = True) -> T:
        """Counts each RequestFailed, and raises the last."""
        attempts, pause = 0, FIRST_PAUSE_SECONDS
        while True:
            attempts += 1
            try:
                return attempt()
            except RequestFailed as failure:
                if failure.cause is None:
                    raise
                self._context.count(failure.cause)
                if attempts > retries:
                    problem = f"{failure}. Gave up after {attempts} attempt(s)"
                    raise RequestFailed(problem, failure.cause, failure.status) from None
                if pause_if_unreadable or failure.cause != UNREADABLE:
                    sleep(min(max(pause, failure.retry_after), LONGEST_PAUSE_SECONDS))
                    pause *= 2

    def post(self, request: dict[str, Any]) -> str:
        deadline, reply = monotonic() + self._timeout, ""
        try:
            with self._client.stream("POST", self._url, content=json.dumps(request, default=str)) as response:
                for part in response.iter_text():
                    reply += part
                    if monotonic() > deadline:  # httpx times each read, so a trickle would never end
                        raise httpx.ReadTimeout("deadline")
        except httpx.TimeoutException:
            raise RequestFailed(f"did not reply within {self._timeout:g} s", TIMEOUTS) from None
        except httpx.HTTPError as error:
            problem = f"could not be reached: {self.excerpt(first_line(error))}"
            raise RequestFailed(problem, SERVER_ERRORS) from None
        if response.is_success:
            return reply
        status = response.status_code
        raise RequestFailed(
            f"replied with HTTP {status}: {self.excerpt(reply or response.reason_phrase)}",
            SERVER_ERRORS if response.is_server_error else _TRANSIENT_CLIENT_ERRORS.get(status),
            status,
            _seconds(response.headers.get("Retry-After", "")),
        )

    def excerpt(self, text: str) -> str:
        return repr(" ".join(self.without_secrets(text).split())[:200])

    def without_secrets(self, text: str) -> str:
        """An error page often repeats the address or the key that it was given."""
        if self._key:
            text = text.replace(self._key, "***").replace(self._key.replace("/", r"\/"), "***")
        for secret in filter(None, self._secrets):
            text = re.sub(rf"(?<!\w){re.escape(secret)}(?!\w)", "***", text)
        return text


def parse_address(address: str, setting: str) -> httpx.URL:
    with suppress(httpx.InvalidURL, UnicodeError):
        url = httpx.URL(address)
        if url.host and (url.port or 0) < 2**16:
            return url
    raise InputError(
        f"{setting} is not a valid address. Write it as http://HOST:PORT/PATH, "
        "with any special characters in a password percent-encoded."
    )


def _seconds(retry_after: str) -> float:
    """The header holds seconds or a date."""
    if re.fullmatch(r"\d+(\.\d+)?", retry_after):
        return float(retry_after)
    try:
        return parsedate_to_datetime(retry_after).timestamp() - time()
    except ValueError:
        return 0.0
