"""One run of one trainer, as the race hands it to a process of its own."""

import json
import sys
import time
from dataclasses import dataclass, field
from pathlib import Path

from benchmarks.race.tasks import TASKS, Task


@dataclass(frozen=True)
class Entry:
    task_name: str
    model: str
    folder: str
    seed: int
    steps: int
    """It stops here, with the schedule of the task's whole length."""
    overrides: list[str] = field(default_factory=list)

    @classmethod
    def from_command_line(cls) -> "Entry":
        return cls(**json.loads(sys.argv[1]))

    @property
    def task(self) -> Task:
        return TASKS[self.task_name]

    def weights(self, step: int) -> Path:
        return Path(self.folder) / f"step-{step}"

    def mark(self, step: int) -> Path | None:
        """Notes the time of a step that is measured. Returns where its weights go, unless it is the last."""
        if step not in self.task.marks(self.steps):
            return None
        with (Path(self.folder) / "marks.jsonl").open("a") as file:
            print(json.dumps({"step": step, "time": time.time()}), file=file)
        return self.weights(step) if step < self.steps else None
