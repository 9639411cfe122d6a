"""Writes each step to the run's folder, the trackers and the observer."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import asdict
from pathlib import Path
from statistics import fmean
from typing import Any

from rlhf.config import Config, dump_config
from rlhf.engine.ranks import Ranks
from rlhf.guards.findings import Event
from rlhf.guards.health import Health
from rlhf.report.diagnose import diagnose
from rlhf.report.page import write_page
from rlhf.rewards.total import Scores
from rlhf.runs.folder import RunFolder
from rlhf.runs.storage import replace_file, writing
from rlhf.runs.trackers import Trackers
from rlhf.training.observer import Observer
from rlhf.training.rollouts import Rollout
from rlhf.training.update import Outcome, Pace

_UPDATE_FIGURES = (
    "logprob_mismatch",
    "actor_loss",
    "critic_loss",
    "actor_grad_norm",
    "critic_grad_norm",
    "clip_share",
)


def measure(rollout: Rollout, scores: Scores, outcome: Outcome, pace: Pace, config: Config) -> dict[str, Any]:
    """A metrics row. It holds no timings, so that a resumed run writes the same rows as one left alone."""
    health = Health.of(rollout.stats)
    return {
        "step": pace.step,
        "reward": _finite_mean(scores.total),
        **{f"reward/{name}": _finite_mean(part) for name, part in scores.parts.items()},
        "kl": health.kl.mean,
        **health.summary(),
        "entropy": health.entropy.mean / health.tokens,
        "early_end": fmean(answer.early_end for answer in rollout.stats),
        **{name: outcome.mean(name) for name in _UPDATE_FIGURES},
        **({"pretrain_loss": outcome.mean("pretrain_loss")} if config.pretrain.path else {}),
        "kl_coefficient": pace.kl_coefficient,
        "learning_rate": pace.learning_rate_factor * config.actor_learning_rate,
        "updates": outcome.updates,
        "applied": outcome.updates > 0,
    }


def _finite_mean(values: Iterable[float | None]) -> float | None:
    finite = [value for value in values if value is not None and math.isfinite(value)]
    return fmean(finite) if finite else None


class Recorder:
    """Every method is collective, so that a full disk stops all ranks."""

    def __init__(self, path: Path, config: Config, ranks: Ranks, observer: Observer) -> None:
        self.path = path
        self.events: list[Event] = []
        self._config, self._ranks, self.observer = config, ranks, observer
        self._folder: RunFolder | None = None
        self._trackers: Trackers | None = None

    @property
    def folder(self) -> RunFolder:
        """Created and locked on first use."""
        self._folder = self._folder or RunFolder(self.path)
        return self._folder

    def open(self, step: int, log_sizes: dict[str, int], reference: dict[str, Any]) -> None:
        def on_main() -> None:
            self._trackers = Trackers(self._config.log, self.folder.path, self._config.model_dump(), step)
            self.folder.rewind(log_sizes)
            replace_file(self.path / "config.yaml", dump_config(self._config))
            self.folder.write_json("reference.json", reference)

        self._ranks.on_main(on_main)

    def step(self, row: dict[str, Any], rollout: Rollout, scores: Scores) -> None:
        shown = zip(rollout.prompts[: self._config.log.samples], rollout.texts, scores.total, strict=False)
        samples = [
            {"step": row["step"], "prompt": p.text, "answer": text, "reward": r} for p, text, r in shown
        ]

        def on_main() -> None:
            self.folder.append("metrics", [row])
            self.folder.append("samples", samples)
            if self._trackers:
                self._trackers.log(row)

        self._ranks.on_main(on_main)
        self.observer.stepped(row, samples)

    def decisions(self, events: Sequence[Event]) -> None:
        if events:
            self._ranks.on_main(lambda: self.folder.append("events", map(asdict, events)))
        self.events += events
        for event in events:
            self.observer.decided(event)

    def log_sizes(self) -> dict[str, int]:
        return self._ranks.on_main(lambda: self.folder.log_sizes())

    def ending(self, result: dict[str, Any]) -> None:
        def on_main() -> None:
            self.folder.write_json("result.json", result)
            with writing(self.path / "report.html"):
                write_page(diagnose(self.path), self.path / "report.html")

        self._ranks.on_main(on_main)

    def close(self) -> None:
        if self._trackers:
            self._trackers.close()
        if self._folder:
            self._folder.close()
