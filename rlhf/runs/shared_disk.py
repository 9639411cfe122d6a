"""Whether every rank sees what the main one writes."""

import os
from pathlib import Path
from uuid import uuid4

from rlhf.core.errors import InputError
from rlhf.core.launcher import name_ranks
from rlhf.engine.ranks import Ranks
from rlhf.runs.storage import DRAFT_PREFIX, writing


def ranks_without(folder: Path, ranks: Ranks, access: int = os.R_OK) -> list[int]:
    """Those that lack this access to the main rank's `folder`. Collective.

    The same path on another node may be another folder, so each looks for a new file there.
    """
    if ranks.size == 1:
        return []

    def leave_marker() -> str:
        with writing(folder):
            folder.mkdir(parents=True, exist_ok=True)
            (marker := folder / f"{DRAFT_PREFIX}{uuid4().hex}").touch()
        return marker.name

    marker = folder / ranks.on_main(leave_marker)
    has_access = ranks.gather(ranks.is_main or (os.access(marker, os.F_OK) and os.access(folder, access)))
    if ranks.is_main:
        marker.unlink(missing_ok=True)
    return [rank for rank in range(ranks.size) if not has_access[rank]]


def require_shared(folder: Path, ranks: Ranks, reason: str, otherwise: str) -> None:
    if blind := ranks_without(folder, ranks):
        raise InputError(
            f"{name_ranks(blind)} cannot see the first node's {folder}, and {reason}. Choose an output_dir "
            f"on a disk that all nodes share, or {otherwise}."
        )
