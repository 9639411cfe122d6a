"""The one owner of the states to go back to, and of the choice of export."""

import math
import time
import zlib
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from itertools import pairwise
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from rlhf.config import Config
from rlhf.config.schema import WHERE_TO_SAMPLE
from rlhf.core.countdown import clock
from rlhf.core.findings import Finding
from rlhf.engine.base import WEIGHT
from rlhf.guards.limits import Verdict
from rlhf.judge.judge import Look
from rlhf.loop.task import Task
from rlhf.reports.outcome import weights_of_step
from rlhf.runs.checkpoints import Checkpoints
from rlhf.runs.pieces import StoredTensors
from rlhf.runs.spooled import SpooledWeights

Weights = Mapping[str, Tensor]
"""This rank's share of each trainable tensor."""

_SHARES_OF_THE_WAY = (0.75, 0.5, 0.3, 0.15)
"""Greedy answers come right and go wrong again along the way, so halving it would miss the best point."""


@dataclass(eq=False)
class Snapshot:
    """Two are the same only if they are one object. A step says how far along it is, not which it is."""

    step: int
    weights: Weights
    """Empty while nothing could use them: with the guards off, a run never goes back."""
    blend: str = ""
    """Which weights these are, if they lie between two steps'."""

    def __str__(self) -> str:
        return self.blend or weights_of_step(self.step)


class Scored(NamedTuple):
    snapshot: Snapshot
    score: float
    """On held-out data: the second opinion's gain if there is one, else the task's own score."""
    gain: float
    """By the trained reward."""


class Admitted(NamedTuple):
    snapshot: Snapshot
    verdict: Verdict


class Snapshots:
    """Every method is collective."""

    def __init__(
        self,
        task: Task,
        checkpoints: Checkpoints,
        folder: Path,
        note: Callable[[str], None],
        refusals: Callable[[Verdict], list[Finding]],
    ) -> None:
        self._task, self._checkpoints, self._folder, self._note = task, checkpoints, folder, note
        self._lead, self._actor = next(iter(task.learners.items()))
        self._refusals, self._seconds_a_verdict = refusals, 0.0
        self._shares, self._may_go_back = checkpoints.shares, task.config.guards.enabled
        self.start = self.take(0) if self._may_go_back else Snapshot(0, {})
        self.latest: Snapshot | None = None
        """The last that was found sound."""
        self.best: Scored | None = None
        self.present: Snapshot | None = self.start
        """The one that the actor holds, if it holds one. A step ends that."""
        self.sound_checkpoints: list[int] = []
        """Their steps, oldest first. They also hold the critic and the optimizers."""

    def take(self, step: int, field: str = WEIGHT, blend: str = "") -> Snapshot:
        return Snapshot(step, self._spooled(partial(self._shares.read, self._actor, field=field)), blend)

    def of_present(self, step: int) -> Snapshot:
        self.present = self.present or Snapshot(step, {})
        self.present.weights = self.present.weights or self.take(step).weights
        return self.present

    def mark_as_sound(self, step: int) -> None:
        """The present weights."""
        self.present = self.of_present(step) if self._may_go_back else self.present or Snapshot(step, {})
        self.latest = self.present

    def place(self, snapshot: Snapshot) -> None:
        self._write(snapshot)
        self.present = snapshot

    def verdict(self, step: int, look: Look) -> Verdict:
        """On the actor's present weights."""
        began = time.monotonic()
        verdict = self._task.verdict(step, look)
        self._seconds_a_verdict = time.monotonic() - began
        return verdict

    def offer_as_best(self, scored: Scored) -> None:
        """Its snapshot is the present one."""
        if scored.score > (self.best.score if self.best else -math.inf):
            self.best = scored._replace(snapshot=self.of_present(scored.snapshot.step))

    def go_back(self, step: int, weights_step: int) -> Snapshot:
        """As far toward the latest sound weights as it takes. The actor is left there."""
        assert self.latest is not None
        found = self._search(self.latest, self.of_present(weights_step), step, "probe")
        self.latest = found.snapshot if found else self.latest
        self.place(self.latest)
        return self.latest

    def restore_checkpoint(self) -> int | None:
        """Gives every model its state in the newest sound checkpoint that is whole, and returns its step."""
        steps = self.sound_checkpoints
        while steps and not self._checkpoints.is_whole(steps[-1]):
            steps.pop()
        if not steps:
            return None
        self._checkpoints.load(steps[-1], self._task.learners)
        state, self.present = self._checkpoints.state(steps[-1]), None
        for name in self._task.rewound:
            self._task.states[name].load_state_dict(state[name])
        return steps[-1]

    def admitted_before(self, refused: Snapshot, step: int) -> Admitted | None:
        """The first weights that are admitted on the way back from these. The actor is left there."""
        known = [self.latest, self.best and self.best.snapshot, self.start]
        earlier = dict.fromkeys(each for each in known if each and each is not refused)
        for far, near in pairwise([refused, *sorted(earlier, key=lambda each: -each.step)]):
            if found := self._search(near, far, step, "admit"):
                return found
            self.place(near)
            if not (verdict := self.verdict(step, "admit")).findings:
                return Admitted(near, verdict)
        return None

    def admitted_best(self, to_beat: float, step: int) -> Admitted | None:
        """If it scores higher and is not the present one. The actor may be left there."""
        if not self.best or self.best.snapshot is self.present or not self.best.score > to_beat:
            return None
        if not self.best.snapshot.weights:
            return None
        self.place(self.best.snapshot)
        verdict = self.verdict(step, "admit")
        return None if self._refusals(verdict) else Admitted(self.best.snapshot, verdict)

    def stored(self) -> tuple[dict[str, Any], dict[str, Weights]]:
        """For a checkpoint: the state, and by field the weights that it does not hold anyway."""
        state: dict[str, Any] = {
            "scored_by": _scored_by(self._task.config),
            "best_score": self.best and self.best.score,
            "best_gain": self.best.gain if self.best else 0.0,
            "sound_checkpoints": self.sound_checkpoints,
        }
        fields, tensors = {self.present: WEIGHT, self.start: None}, {}
        for name, snapshot in (("latest", self.latest), ("best", self.best and self.best.snapshot)):
            if snapshot and snapshot not in fields and not snapshot.weights:
                state[name] = self._last_sound_checkpoint()
                continue
            if snapshot and fields.setdefault(snapshot, name) == name:
                tensors[name] = snapshot.weights
            place = {"checkpoint": None, "field": fields.get(snapshot)}
            state[name] = snapshot and {"step": snapshot.step, "blend": snapshot.blend, **place}
        return state, tensors

    def restore(self, step: int, state: dict[str, Any]) -> None:
        """From the checkpoint of this step, which the models have been given."""
        known: dict[tuple[int, str], Snapshot | None] = {}

        def restored(stored: dict[str, Any]) -> Snapshot | None:
            if stored["field"] is None:
                return self.start
            place = stored["checkpoint"] or step, stored["field"]
            if place not in known:
                tensors = self._checkpoints.tensors(place[0], self._lead, place[1])
                known[place] = None
                if tensors is not None:
                    weights = self._spooled(partial(self._share_of, tensors))
                    known[place] = Snapshot(stored["step"], weights, stored["blend"])
            return known[place]

        if (latest := state["latest"]) and self._may_go_back:
            self.latest = restored(latest) or self.start
        elif latest:
            self.latest = Snapshot(latest["step"], {}) if latest["field"] else self.start
        config = self._task.config
        is_comparable = state["scored_by"] in ("", _scored_by(config), _scored_by(config, may_move=False))
        if state["best"] and is_comparable and (best := restored(state["best"])):
            self.best = Scored(best, state["best_score"], state["best_gain"])
        self.present, self.sound_checkpoints = known.get((step, WEIGHT)), state["sound_checkpoints"]

    def _last_sound_checkpoint(self) -> dict[str, Any] | None:
        """Stands in for sound weights that were not kept, in case a resume turns the guards on."""
        if not self.sound_checkpoints:
            return None
        step = self.sound_checkpoints[-1]
        return {"step": step, "blend": "", "checkpoint": step or None, "field": WEIGHT if step else None}

    def _search(self, near: Snapshot, far: Snapshot, step: int, confirming: Look) -> Admitted | None:
        """The accepted point nearest to `far` on the line between the two (after Ramé et al., 2024, WARP)."""
        if far.step - near.step < 2:
            return None
        tries = len(_SHARES_OF_THE_WAY)
        self._note(
            f"Searching for sound weights between steps {near.step} and {far.step}: up to {tries} tries, "
            f"which may take {clock(math.ceil(tries * self._seconds_a_verdict))}"
        )
        for share in _SHARES_OF_THE_WAY:
            self._write(near, far, share)
            if self._refusals(self._task.verdict(step, "screen")):
                continue
            if not self._refusals(verdict := self.verdict(step, confirming)):
                along = max(near.step + 1, math.floor(near.step + share * (far.step - near.step)))
                blend = f"weights {share:.0%} of the way from step {near.step} to step {far.step}"
                self.present = self.take(along, blend=blend)
                return Admitted(self.present, verdict)
        return None

    def _write(self, near: Snapshot, far: Snapshot | None = None, share: float = 0.0) -> None:
        self.present = None
        for name in self._actor.shapes:
            tensor = near.weights[name].to(self._actor.device)
            if far:
                tensor = tensor.lerp(far.weights[name].to(tensor.device), share)
            self._shares.write(self._actor, name, WEIGHT, tensor)

    def _share_of(self, tensors: StoredTensors, name: str) -> Tensor:
        shares, shape = self._shares, self._actor.shapes[name]
        return (
            shares.shaped(tensors.part(name, shares.span(shape)), shape) if shares.writes else torch.empty(0)
        )

    def _spooled(self, read: Callable[[str], Tensor]) -> Weights:
        weights = SpooledWeights(self._folder)
        for name in self._actor.shapes:
            self._task.engine.ranks.together(partial(weights.put, name, read(name)))
        return weights


def _scored_by(config: Config, may_move: bool = True) -> str:
    """Scores from before a resume stay comparable only while this stays the same.

    Earlier releases took the paths within the run's folder whole, so their digests hold only in place.
    """
    how_called = dict.fromkeys(("concurrency", "on_error", "max_skipped_share", "judge"), True)
    settings = config.model_dump_json(
        include={"generation": True, "eval": {"answers", "reward"}},
        exclude={
            "generation": WHERE_TO_SAMPLE,
            "eval": {"reward": {**how_called, "sum": {"__all__": how_called}}},
        },
    )
    if may_move:
        settings = settings.replace(f'"{config.output_dir}/', '"')
    sources = config.eval.reward.sources if config.eval.reward else []
    judges = "".join(str(source.judge.identity) for source in sources if source.judge)
    return str(zlib.crc32((settings + judges).encode()))
