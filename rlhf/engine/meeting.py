"""How the ranks find one another, also when a launcher has started them again.

torchrun's store outlives its workers. A restarted rank would read the last attempt's addresses there, so each
attempt takes a prefix of its own. torchrun's count of restarts cannot serve, as it differs between nodes.
"""

import json
import os
import time
from collections.abc import Iterator
from datetime import timedelta
from urllib.parse import urlparse
from uuid import uuid4

import torch.distributed as dist

from rlhf.core.errors import RankLost, first_line
from rlhf.core.launcher import Launch, find_launch, name_ranks

_SCHEME = "rlhf"
_LEAST_PATIENCE_SECONDS = 120.0
"""Ranks take very different times over their imports."""
_POLL_SECONDS = 0.1


def init_method(rank_timeout: float) -> str:
    """For `init_process_group`, in place of env://."""
    return f"{_SCHEME}://{max(rank_timeout, _LEAST_PATIENCE_SECONDS):.0f}"


def meet(store: dist.Store, launch: Launch, patience: float) -> dist.Store:
    """A part of `store` that no earlier attempt has written to. Collective.

    Each process has a random name. Rank 0 invites whoever last claimed a rank, who may have died since, and
    lets all go on once each has accepted.
    """
    name, deadline = uuid4().hex, time.monotonic() + patience
    store.set(f"rlhf/rank/{launch.rank}", name)
    while absent := _accept(store, name) if launch.rank else _invite(store, name, launch.size):
        if time.monotonic() > deadline:
            raise RankLost(
                f"{name_ranks(absent)} did not join within {patience:g} s. See whether that node has "
                "started, and what it printed. To wait longer, raise train.rank_timeout."
            )
        time.sleep(_POLL_SECONDS)
    return dist.PrefixStore(_read(store, f"rlhf/admitted/{name}"), store)


def _invite(store: dist.Store, host: str, size: int) -> list[int]:
    """The ranks that are still absent."""
    guests = {rank: _read(store, f"rlhf/rank/{rank}") for rank in range(1, size)}
    absent = [rank for rank, guest in guests.items() if _read(store, f"rlhf/accepted/{guest}") != host]
    for guest in filter(None, guests.values()):
        store.set(f"rlhf/invited/{guest}", json.dumps([host, absent]))
    for member in () if absent else (*guests.values(), host):
        store.set(f"rlhf/admitted/{member}", host)
    return absent


def _accept(store: dist.Store, guest: str) -> list[int]:
    if _read(store, f"rlhf/admitted/{guest}"):
        return []
    host, absent = json.loads(_read(store, f"rlhf/invited/{guest}") or '["", []]')
    store.set(f"rlhf/accepted/{guest}", host)
    return absent or [0]


def _read(store: dist.Store, key: str) -> str:
    return store.get(key).decode() if store.check([key]) else ""


def _rendezvous(url: str, **_: object) -> Iterator[tuple[dist.Store, int, int]]:
    launch, patience = find_launch() or Launch(), float(urlparse(url).netloc)
    host, port = os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"])
    try:
        store = dist.TCPStore(
            host,
            port,
            is_master=launch.rank == 0 and os.environ.get("TORCHELASTIC_USE_AGENT_STORE") != "True",
            timeout=timedelta(seconds=patience),
            wait_for_workers=False,
            multi_tenant=True,
        )
        own = meet(store, launch, patience)
    except dist.DistError as error:
        raise RankLost(
            f"The ranks cannot meet at {host}:{port}: {first_line(error)}. See whether the first node has "
            "started, and check MASTER_ADDR and MASTER_PORT."
        ) from None
    yield own, launch.rank, launch.size


dist.register_rendezvous_handler(_SCHEME, _rendezvous)
