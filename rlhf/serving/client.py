"""Requests to one server. Whatever goes wrong with one is a ServerFault."""

import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

import httpx

from rlhf.config.sharing import without_credentials
from rlhf.core.errors import ServerError, first_line
from rlhf.rewards.endpoint import parse_address

KEY_VARIABLE = "VLLM_API_KEY"
_SECONDS_FOR_A_SIGN_OF_LIFE = 5
_REMEDIES = {
    "/server_info": "Start it with VLLM_SERVER_DEV_MODE=1 in its environment.",
    "/version": "generation.url has to be the address of `vllm serve`.",
}
"""For a server that does not know this path."""


class ServerFault(ServerError):
    """One that another attempt may get past."""


class Client:
    def __init__(self, address: str, timeout: float) -> None:
        url = parse_address(address.rstrip("/").removesuffix("/v1"), "generation.url")
        self.host, self._timeout, self._key = url.host, timeout, os.environ.get(KEY_VARIABLE)
        self.name = f"The vLLM server at {without_credentials(str(url))}"
        self._http = httpx.Client(
            base_url=url.copy_with(userinfo=b""),
            auth=(url.username, url.password) if url.userinfo else None,
            headers={"Authorization": f"Bearer {self._key}"} if self._key else {},
            timeout=timeout,
            # vLLM closes an idle connection after 5 s, perhaps just as it is used again.
            limits=httpx.Limits(max_connections=None, max_keepalive_connections=0),
            trust_env=url.host not in ("localhost", "127.0.0.1", "::1"),  # a proxy cannot reach this machine
        )

    def get(self, path: str, **query: Any) -> httpx.Response:
        return self._request("GET", path, params=query)

    def post(self, path: str, **body: Any) -> httpx.Response:
        return self._request("POST", path, json=body)

    def tidy(self, path: str, **body: Any) -> None:
        """For a request that is not worth waiting for, or failing on."""
        with suppress(ServerFault):
            self._request("POST", path, json=body, timeout=_SECONDS_FOR_A_SIGN_OF_LIFE)

    def is_up(self) -> bool:
        try:
            # Any reply of its own will do: the checks that follow say what is wrong with it.
            return not self._http.get("/health", timeout=_SECONDS_FOR_A_SIGN_OF_LIFE).is_server_error
        except httpx.HTTPError:
            return False

    @contextmanager
    def reading(self) -> Iterator[None]:
        """Around code that takes a reply apart."""
        try:
            yield
        except ServerError:
            raise
        except (ValueError, LookupError, TypeError, AttributeError) as error:
            raise self.fault(f"gave a reply that cannot be read ({error!r}).") from None

    def fault(self, problem: str) -> ServerFault:
        return ServerFault(f"{self.name} {problem}")

    def close(self) -> None:
        self._http.close()

    def _request(self, method: str, path: str, **options: Any) -> httpx.Response:
        try:
            response = self._http.request(method, path, **options)
        except httpx.TimeoutException:
            raise self.fault(f"did not reply to {path} within vllm.timeout, {self._timeout:g} s.") from None
        except httpx.HTTPError as error:
            raise self.fault(f"could not be reached: {first_line(error).rstrip('.')}.") from None
        if response.is_success:
            return response
        text = " ".join((response.text.replace(self._key, "***") if self._key else response.text).split())
        remedies = {401: f"Put its key in {KEY_VARIABLE}.", 404: _REMEDIES.get(path, "")}
        remedy = remedies.get(response.status_code, "")
        raise self.fault(
            f"replied to {path} with HTTP {response.status_code}: {text[:300]!r}. {remedy}".strip()
        )
