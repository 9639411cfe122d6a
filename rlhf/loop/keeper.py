"""The actor's verified weights, and the way back to them."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from rlhf.engine.base import WEIGHT, Learner
from rlhf.engine.ranks import Ranks
from rlhf.guards.health import Figure
from rlhf.guards.verdict import Verdict
from rlhf.runs.shelf import Shelf

Weights = Mapping[str, Tensor]
"""Empty on every rank but the main one."""


@dataclass(frozen=True)
class Kept:
    step: int
    """For a blend, the step that lies as far along."""
    weights: Weights
    merit: float | None = None
    """The second opinion's gain if there is one, else the mean reward."""
    gain: float = 0.0
    """By the trained reward, where there is a second opinion."""
    blend: str = ""

    def __str__(self) -> str:
        return self.blend or f"weights of step {self.step}"


class Keeper:
    """Every method is collective."""

    def __init__(self, actor: Learner, ranks: Ranks, merit_by: str, folder: Path) -> None:
        self._actor, self._ranks, self.merit_by, self._folder = actor, ranks, merit_by, folder
        self.start = self.copy(0)
        self.latest: Kept | None = None
        self.peak: Kept | None = None

    def copy(self, step: int, field: str = WEIGHT) -> Kept:
        return Kept(step, self._shelved(partial(self._actor.read, field=field)))

    def _shelved(self, read: Callable[[str], Any]) -> Weights:
        """`read` is called on every rank, and has to give the tensor on the main one."""
        shelf = Shelf(self._folder)
        for name in self._actor.shapes:
            self._ranks.on_main(partial(shelf.put, name, read(name)))
        return shelf

    def place(self, near: Kept, far: Kept | None = None, share: float = 0.0) -> None:
        """Give the actor these weights, or those `share` of the way from them to `far`."""
        for name, shape in self._actor.shapes.items():
            tensor = near.weights[name] if near.weights else torch.empty(shape)
            tensor = tensor.to(self._actor.device)
            if far and far.weights:
                tensor = tensor.lerp(far.weights[name].to(tensor.device), share)
            self._actor.write(name, WEIGHT, self._ranks.broadcast(tensor))

    def keep(self, state: Kept, merit: Figure | None, gain: float = 0.0) -> None:
        """A later state takes over as the peak unless it is worse beyond doubt."""
        self.latest = replace(state, gain=gain)
        best = self.peak.merit if self.peak else None
        if best is None:
            self.peak = replace(self.latest, merit=merit.mean if merit else None)
        elif merit and merit.mean + merit.error >= best:
            self.peak = replace(self.latest, merit=max(best, merit.mean))

    def furthest(
        self, near: Kept, far: Kept, judge: Callable[[], Verdict], parts: int
    ) -> tuple[Kept, Verdict] | None:
        """The verified point nearest to `far` on the line between the two. The actor is left anywhere.

        Greedy answers come right and go wrong again along the line, so halving it would miss the best point.
        """
        for part in reversed(range(1, parts if near.step != far.step else 0)):
            share = part / parts
            self.place(near, far, share)
            if (verdict := judge()).verified:
                blend = f"weights {share:.0%} of the way from step {near.step} to step {far.step}"
                step = math.ceil(near.step + share * (far.step - near.step))
                return replace(self.copy(step), blend=blend), verdict
        return None

    def stored(self, weights_step: int) -> tuple[dict[str, Any], dict[str, Weights]]:
        """For a checkpoint: the state, and by field the weights that it does not hold anyway."""
        state: dict[str, Any] = {"merit_by": self.merit_by}
        fields, tensors = {weights_step: WEIGHT, 0: None}, {}
        for name, kept in (("latest", self.latest), ("peak", self.peak)):
            if kept and fields.setdefault(kept.step, name) == name:
                tensors[name] = kept.weights
            state[name] = kept and {
                **{key: getattr(kept, key) for key in ("step", "merit", "gain", "blend")},
                "checkpoint": None,
                "field": fields[kept.step],
            }
        return state, tensors

    def restore(self, state: dict[str, Any], read: Callable[[int | None, str], Weights | None]) -> None:
        """`read` takes a checkpoint, None for the resumed one, and a field. It gives None for a lost one."""
        known = {0: self.start.weights}

        def restored(stored: dict[str, Any] | None) -> Kept | None:
            if stored is None:
                return None
            step = stored["step"]
            if step not in known:
                if (weights := read(stored["checkpoint"], stored["field"])) is None:
                    return self.start
                known[step] = self._shelved(weights.get)
            merit = stored["merit"] if state["merit_by"] == self.merit_by else None
            return Kept(step, known[step], merit, stored["gain"], stored["blend"])

        self.latest, self.peak = restored(state["latest"]), restored(state["peak"])
