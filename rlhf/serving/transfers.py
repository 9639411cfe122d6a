"""The ways by which the actor's weights reach the servers through a folder: as an adapter, or whole."""

import shutil
import time
from pathlib import Path
from typing import Protocol
from uuid import uuid4

import torch

from rlhf.engine.base import Learner
from rlhf.engine.ranks import Ranks
from rlhf.rollout.content import Vocabulary
from rlhf.runs.export import export, write_bare_adapter
from rlhf.serving.client import Client, ServerFault
from rlhf.serving.servers import Servers

_RESETS, _SECONDS_BETWEEN_RESETS = 20, 0.25


class Transfer(Protocol):
    def send(self) -> str:
        """Returns the name to ask for these weights by. Collective, while no server is sampling."""
        ...

    def forget(self) -> None:
        """On the main rank, before the servers are started again or left."""
        ...


class AdapterTransfer:
    """Each adapter has a new name, or the server's prefix cache would serve the last one's."""

    def __init__(self, actor: Learner, ranks: Ranks, servers: Servers, folder: Path) -> None:
        self._actor, self._ranks, self._servers, self._folder = actor, ranks, servers, folder
        self._loaded: str | None = None

    def send(self) -> str:
        name = f"actor-{uuid4().hex}"  # the main rank's is the one that counts
        write_bare_adapter(self._actor, self._folder / name, self._ranks)
        return self._ranks.on_main(lambda: self._load(name))

    def forget(self) -> None:
        if name := self._loaded:
            for client in self._servers.clients:
                client.tidy("/v1/unload_lora_adapter", lora_name=name)
            shutil.rmtree(self._folder / name, ignore_errors=True)
        self._loaded = None

    def _load(self, name: str) -> str:
        self.forget()
        self._loaded, path = name, self._folder / name
        request = {"lora_name": name, "lora_path": str(path)}
        self._servers.each(lambda client: _hand_over(client, "/v1/load_lora_adapter", path, request))
        return name


class DiskTransfer:
    def __init__(
        self,
        actor: Learner,
        vocabulary: Vocabulary,
        dtype: torch.dtype,
        ranks: Ranks,
        servers: Servers,
        folder: Path,
    ) -> None:
        self._actor, self._vocabulary, self._dtype = actor, vocabulary, dtype
        self._ranks, self._servers, self._path = ranks, servers, folder / "actor"

    def send(self) -> str:
        export(self._actor, self._vocabulary, self._path, self._ranks, self._dtype)
        return self._ranks.on_main(self._load)

    def forget(self) -> None:
        """The servers keep the last weights that they were sent."""

    def _load(self) -> str:
        request = {"method": "reload_weights", "kwargs": {"weights_path": str(self._path)}}
        self._servers.each(lambda client: _hand_over(client, "/collective_rpc", self._path, request))
        self._servers.each(reset_prefix_cache)
        return self._servers.model


def reset_prefix_cache(client: Client) -> None:
    """It is refused while a request is running, as the rest of a batch that failed may be."""
    for _ in range(_RESETS):
        reply = client.post("/reset_prefix_cache")
        with client.reading():
            if not reply.content or reply.json()["success"]:  # before 0.26 it says nothing
                return
        client.tidy("/abort_requests")
        time.sleep(_SECONDS_BETWEEN_RESETS)
    raise client.fault("kept its prefix cache, as it does while another client is using it.")


def _hand_over(client: Client, endpoint: str, path: Path, request: dict) -> None:
    try:
        client.post(endpoint, **request)
    except ServerFault as fault:
        raise ServerFault(f"{fault} If it cannot see {path.parent}, set vllm.folder to one it can.") from None
