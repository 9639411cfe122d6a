"""Whole weights from the main rank's GPU straight to the servers', one tensor at a time."""

import base64
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from rlhf.engine.base import Learner
from rlhf.engine.ranks import Ranks
from rlhf.rewards import threads
from rlhf.rollout.content import Vocabulary
from rlhf.runs.export import export
from rlhf.runs.tensor_files import Layout
from rlhf.serving.client import Client
from rlhf.serving.nccl_link import Link
from rlhf.serving.servers import Servers, results_of
from rlhf.serving.transfers import reset_prefix_cache


class NCCLTransfer:
    """It stands where an export's files would, so the servers get the names and values of a checkpoint."""

    def __init__(
        self,
        actor: Learner,
        vocabulary: Vocabulary,
        dtype: torch.dtype,
        ranks: Ranks,
        servers: Servers,
        folder: Path,
    ) -> None:
        self._export = partial(export, actor, vocabulary, folder / "actor", ranks, dtype, self._begin)
        self._device, self._ranks, self._servers = actor.device, ranks, servers
        self._link: Link | None = None
        self.missing: dict[str, Tensor] = {}

    def send(self) -> str:
        self._export()
        return self._ranks.on_main(self._finish)

    def forget(self) -> None:
        for client in self._servers.clients if self._link else ():
            client.tidy("/shutdown_weight_transfer_engine")
        self._link = None

    def put(self, name: str, tensor: Tensor) -> None:
        assert self._link is not None
        dtype = self.missing.pop(name).dtype
        info = {"names": [name], "dtype_names": [str(dtype).removeprefix("torch.")], "shapes": [tensor.shape]}
        requests = [{"update_info": info}] * len(self._servers.clients)
        self._meet("/update_weights", requests, partial(self._link.broadcast, tensor.to(dtype)))

    def _begin(self, _: Path, layout: Layout) -> "NCCLTransfer":
        self._link, self.missing = self._link or self._connect(), dict(layout)
        self._servers.each(lambda client: client.post("/start_weight_update"))
        return self

    def _finish(self) -> str:
        self._servers.each(lambda client: client.post("/finish_weight_update"))
        self._servers.each(reset_prefix_cache)
        return self._servers.model

    def _connect(self) -> Link:
        link, workers = Link(self._device), self._servers.each(_workers)
        group = {
            "nccl_unique_id_b64": base64.b64encode(link.unique_id).decode(),
            "world_size": 1 + sum(workers),
        }
        requests = [{"init_info": group | {"rank_offset": 1 + sum(workers[:n])}} for n in range(len(workers))]
        self._meet("/init_weight_transfer_engine", requests, partial(link.join, 1 + sum(workers)))
        return link

    def _meet(self, endpoint: str, requests: list[dict[str, Any]], own_part: Callable[[], None]) -> None:
        """A server replies only once this side has done its part, which hangs if the server has failed."""
        pairs = zip(self._servers.clients, requests, strict=True)
        calls: list[Callable[[], Any]] = [partial(client.post, endpoint, **body) for client, body in pairs]
        results_of(threads.start([*calls, own_part], len(calls) + 1))


def _workers(client: Client) -> int:
    with client.reading():
        return int(client.get("/get_world_size").json()["world_size"])
