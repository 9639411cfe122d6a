"""Writes each step to the run's folder, the trackers and the observer."""

from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any

from rlhf.config import Config, dump_config
from rlhf.core.countdown import Countdown
from rlhf.core.findings import Event
from rlhf.engine.ranks import Ranks
from rlhf.loop.observer import Observer
from rlhf.reports.diagnose import diagnose
from rlhf.reports.page import write_page
from rlhf.runs.folder import RunFolder
from rlhf.runs.storage import replace_file, writing
from rlhf.runs.trackers import Trackers


class Recorder:
    """Every method is collective, so that a full disk stops all ranks."""

    def __init__(self, path: Path, config: Config, ranks: Ranks, observer: Observer) -> None:
        self.path = path
        self.events: list[Event] = []
        self._config, self._ranks, self.observer = config, ranks, observer
        self._folder: RunFolder | None = None
        self._trackers: Trackers | None = None
        self._countdown: Countdown | None = None

    @property
    def folder(self) -> RunFolder:
        """Created on first use."""
        self._folder = self._folder or RunFolder(self.path)
        return self._folder

    def open(self, step: int, log_sizes: dict[str, int], reference: dict[str, Any]) -> None:
        def on_main() -> None:
            self._trackers = Trackers(self._config.log, self.folder.path, self._config.model_dump(), step)
            self.folder.rewind(log_sizes)
            replace_file(self.path / "config.yaml", dump_config(self._config))
            self.folder.write_json("reference.json", reference)

        self._ranks.on_main(on_main)

    def started(self, step: int, total_steps: int) -> None:
        self._countdown = Countdown(step, total_steps)
        self.observer.started(self.path, step, total_steps)

    def step(self, row: dict[str, Any], samples: list[dict[str, Any]]) -> None:
        def on_main() -> None:
            self.folder.append("metrics", [row])
            self.folder.append("samples", samples)
            if countdown := self._countdown:
                self.folder.write_progress(countdown.total_steps, countdown.seconds_left(row["step"]))
            if self._trackers:
                self._trackers.log(row, samples)

        self._ranks.on_main(on_main)
        self.observer.stepped(row, samples)
        self.observer.call_back(row, samples)

    def decisions(self, events: Sequence[Event]) -> None:
        if events:
            self._ranks.on_main(lambda: self.folder.append("events", map(asdict, events)))
        self.events += events
        for event in events:
            self.observer.decided(event)

    def remove(self, name: str) -> None:
        self._ranks.on_main(lambda: self.folder.remove(name))

    def healthy_result(self) -> dict[str, Any] | None:
        return self._ranks.on_main(lambda: self.folder.healthy_result())

    def log_sizes(self) -> dict[str, int]:
        return self._ranks.on_main(lambda: self.folder.log_sizes())

    def ending(self, result: dict[str, Any]) -> str:
        """Returns the verdict. It is the report's, which also reads what happened before a resume."""

        def on_main() -> str:
            self.folder.write_json("result.json", result)
            diagnosis = diagnose(self.path)
            self.folder.write_json("result.json", result | {"verdict": diagnosis.verdict})
            with writing(self.path / "report.html"):
                write_page(diagnosis, self.path / "report.html")
            return diagnosis.verdict

        return self._ranks.on_main(on_main)

    def close(self) -> None:
        if self._trackers:
            self._trackers.close()
        if self._folder:
            self._folder.close()
