"""The main rank's sign of life in the run's folder, by which a report tells a slow run from a stalled one."""

import json
import platform
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from rlhf.core.countdown import clock
from rlhf.core.errors import RankLost
from rlhf.runs.storage import draft_of

PULSE = ".pulse.json"
_LONGEST_GAP_SECONDS, _SHORTEST_GAP_SECONDS = 60.0, 3.0
_POLL_SECONDS = 0.25


@contextmanager
def pulsing(folder: Path, rank_timeout: float, trouble: Callable[[], str]) -> Iterator[None]:
    """The pulse stays behind if a rank was lost."""
    path, ended = folder / PULSE, threading.Event()
    gap = max(_SHORTEST_GAP_SECONDS, min(rank_timeout, _LONGEST_GAP_SECONDS))

    def write(said: str) -> None:
        with suppress(OSError):  # a full disk is for the run's own writes to report
            draft_of(path).write_text(json.dumps({"host": platform.node(), "gap": gap, "trouble": said}))
            draft_of(path).replace(path)

    def beat() -> None:
        said, due = "", 0.0
        while not ended.wait(_POLL_SECONDS):
            if (now := trouble()) != said or time.monotonic() > due:
                write(said := now)
                due = time.monotonic() + gap / 6

    thread, loss = threading.Thread(target=beat, daemon=True), ""
    thread.start()
    try:
        yield
    except RankLost as error:
        loss = str(error)
        raise
    finally:
        ended.set()
        thread.join()
        if loss:
            write(loss)
        else:
            clear_pulse(folder)


def clear_pulse(folder: Path) -> None:
    for path in (folder / PULSE, draft_of(folder / PULSE)):
        with suppress(OSError):
            path.unlink()


def read_stall(folder: Path) -> str:
    """Why a run on several ranks is not going on. Empty if it is, or if it was not such a run."""
    try:
        pulse, silence = (
            json.loads((folder / PULSE).read_bytes()),
            time.time() - (folder / PULSE).stat().st_mtime,
        )
        if pulse["trouble"] or silence <= pulse["gap"]:
            return str(pulse["trouble"])
        return (
            f"Rank 0 on {pulse['host']} has given no sign of life for {clock(silence)}: it is frozen or gone."
        )
    except (OSError, ValueError, LookupError, TypeError):
        return ""
