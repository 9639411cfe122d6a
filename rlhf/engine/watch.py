"""Notices a rank that has died or frozen, names it, and ends the others, which would wait for it for hours.

Each rank leaves a sign of life in the ranks' store, outside any collective call. One thread talks to the
store, and another watches the clock, since a call to a store on a frozen node never returns.
"""

import json
import logging
import os
import platform
import sys
import threading
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import asdict, dataclass, field
from uuid import uuid4

import torch.distributed as dist

from rlhf.core import signals
from rlhf.core.errors import RankLost, first_line
from rlhf.core.launcher import name_ranks
from rlhf.engine.ranks import Ranks

BEAT_SECONDS = 0.5
"""Longer from 50 ranks on, as every rank reads every sign."""
SECONDS_AFTER_A_SIGNAL = 15.0
"""For a rank that has been silent since before the signal. Launchers kill 30 seconds after theirs."""
_SECONDS_TO_NOTICE = 60.0
_BEATS_AFTER_A_BREAK, _BEATS_TO_EXPLAIN, _BEATS_TO_BE_HEARD, _BEATS_TO_UNWIND = 6, 20, 4, 20
_ADVICE = (
    "The steps since the last checkpoint are lost. Unless the launcher restarts the run, go on with --resume."
)


@dataclass
class _Sign:
    beat: int = 0
    gathers: int = 0
    has_finished: bool = False
    failure: str = ""
    """The error that this rank left with."""
    loss: str = ""
    """What this rank has concluded about those in `lost`."""
    lost: list[int] = field(default_factory=list)


class _Watch:
    def __init__(self, ranks: Ranks, limit: float) -> None:
        self.limit, self.trouble = limit, ""
        self._ranks, self._beat = ranks, BEAT_SECONDS * max(1, ranks.size / 50)
        self._own, self._signs = _Sign(), [_Sign() for _ in range(ranks.size)]
        self._ended, self._broken, self._explained = threading.Event(), threading.Event(), threading.Event()
        # A connection of its own, since the main thread holds the usual one while it waits for a key.
        self._store = dist.distributed_c10d._get_default_store().clone()  # type: ignore[attr-defined]
        self._key = f"rlhf/sign/{uuid4().hex}"
        self._post()
        members = ranks.gather((self._key, platform.node(), os.environ.get("GROUP_RANK")))
        self._keys, self._nodes = [member[0] for member in members], [member[1:] for member in members]
        self._threads = [threading.Thread(target=work, daemon=True) for work in (self._talk, self._listen)]
        for thread in self._threads:
            thread.start()

    def end(self, error: BaseException | None) -> None:
        self._own.has_finished, self._own.failure = error is None, first_line(error) if error else ""
        self._ended.set()
        for thread in self._threads:
            thread.join(_BEATS_TO_BE_HEARD * self._beat)

    def explain_break(self) -> str:
        """Who is gone, now that a collective call has failed. Empty if every rank is there."""
        self._broken.set()
        self._explained.wait(_BEATS_TO_EXPLAIN * self._beat)
        return self._own.loss

    def _post(self) -> None:
        self._own.beat, self._own.gathers = self._own.beat + 1, Ranks.gathers
        self._store.set(self._key, json.dumps(asdict(self._own)))

    def _talk(self) -> None:
        with suppress(RuntimeError):  # a store that has gone shows as this rank's own silence
            while not self._ended.wait(self._beat):
                self._post()
                self._signs = [_Sign(**json.loads(sign)) for sign in self._store.multi_get(self._keys)]
            self._post()

    def _listen(self) -> None:
        # Time is counted in this thread's own beats, so a job that is suspended as a whole blames nobody.
        before, silences, waited, since_signal = self._signs, [0.0] * self._ranks.size, 0.0, 0.0
        while not self._ended.wait(self._beat):
            signs = self._signs
            silences = [
                silence + self._beat if sign.beat == old.beat and not sign.has_finished else 0.0
                for sign, old, silence in zip(signs, before, silences, strict=True)
            ]
            has_moved = any(sign.gathers != old.gathers for sign, old in zip(signs, before, strict=True))
            waited = 0.0 if has_moved else waited + self._beat
            since_signal = since_signal + self._beat if signals.caught else 0.0
            before, longest = signs, max(silences)
            if told := next((sign for sign in signs if sign.loss), None):
                return self._give_up(told.lost, told.loss)
            if longest >= self._patience(longest, since_signal):
                lost, seen = self._silent(signs, silences)
                return self._give_up(lost, f"{seen} {_ADVICE}")
            is_noticed = longest >= _SECONDS_TO_NOTICE
            self._notice(
                self._silent(signs, silences)[1] if is_noticed else self._late(signs, silences, waited)
            )
        return None

    def _patience(self, silence: float, since_signal: float) -> float:
        least = _BEATS_AFTER_A_BREAK * self._beat
        if self._broken.is_set():
            return least
        # A rank that has heard the signal is saving, and may be too busy to give signs.
        has_missed_signal = 0 < since_signal <= silence + _BEATS_TO_BE_HEARD * self._beat
        return max(least, min(self.limit, SECONDS_AFTER_A_SIGNAL) if has_missed_signal else self.limit)

    def _silent(self, signs: Sequence[_Sign], silences: Sequence[float]) -> tuple[list[int], str]:
        longest = max(silences)
        silent = [rank for rank, silence in enumerate(silences) if silence >= longest / 2]
        if failed := [rank for rank in silent if signs[rank].failure]:
            return failed, f"{self._name(failed)} failed: {signs[failed[0]].failure.rstrip('.')}."
        state = "gone" if self._broken.is_set() else f"silent for {longest:.0f} s"
        if self._ranks.rank in silent:  # its own signs do not come back
            return [0], f"{self._name([0])}, where the ranks meet: {state}, or cut off from this node."
        return silent, f"{self._name(silent)}: {state}."

    def _late(self, signs: Sequence[_Sign], silences: Sequence[float], waited: float) -> str:
        """A slow reward or a long export is no reason to end a run."""
        late = [rank for rank, sign in enumerate(signs) if sign.gathers < max(s.gathers for s in signs)]
        is_alive = bool(late) and all(silences[rank] < waited / 2 for rank in late)
        if not is_alive or waited < max(self.limit, _BEATS_AFTER_A_BREAK * self._beat):
            return ""
        return f"{self._name(late)}: alive, but the others have waited over {self.limit:g} s, and wait on."

    def _name(self, ranks: Sequence[int]) -> str:
        return f"{name_ranks(ranks)} on {', '.join(dict.fromkeys(self._nodes[rank][0] for rank in ranks))}"

    def _notice(self, trouble: str) -> None:
        if trouble and not self.trouble and self._ranks.is_main:
            logging.getLogger("rlhf").warning(trouble)
        self.trouble = trouble

    def _give_up(self, lost: list[int], loss: str) -> None:
        self._own.lost, self._own.loss, self.trouble = lost, loss, loss
        here = [rank for rank, node in enumerate(self._nodes) if node == self._nodes[self._ranks.rank]]
        if self._ranks.rank == min([rank for rank in here if rank not in lost] or here):
            with suppress(OSError, ValueError):
                print(f"error: {loss}", file=sys.stderr, flush=True)
        time.sleep(_BEATS_TO_BE_HEARD * self._beat)
        self._explained.set()
        # Nothing can be raised in a thread that waits in a collective call.
        if not self._ended.wait(_BEATS_TO_UNWIND * self._beat if self._broken.is_set() else 0):
            os._exit(RankLost.status)


_watch: _Watch | None = None


def trouble() -> str:
    """Which ranks keep the run from going on, if any do."""
    watch = _watch
    return watch.trouble if watch else ""


@contextmanager
def watching(ranks: Ranks, limit: float) -> Iterator[None]:
    """Collective. A pipeline's stages share one watch, each with its own limit."""
    global _watch
    if ranks.size == 1:
        yield
    elif watch := _watch:
        outer_limit, watch.limit = watch.limit, limit
        try:
            with naming_the_lost():
                yield
        finally:
            watch.limit = outer_limit
    else:
        watch = _watch = _Watch(ranks, limit)
        failure = None
        try:
            with naming_the_lost():
                yield
        except BaseException as error:
            failure = error
            raise
        finally:
            watch.end(failure)
            _watch, failure = None, None


@contextmanager
def naming_the_lost() -> Iterator[None]:
    """Turns a broken connection's error into one that says which rank has gone."""
    try:
        yield
    except RuntimeError as error:
        is_break = isinstance(error, dist.DistError) or "gloo" in str(error).lower()
        if _watch is None or isinstance(error, RankLost) or not is_break:
            raise
        with signals.catching_signals():  # the launcher is ending this rank already
            loss = _watch.explain_break()
        if not loss:
            raise
        raise RankLost(loss, is_told=True) from None
