"""A run's folder may be moved, copied or renamed. The paths into it that it has stored then follow it."""

import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

from rlhf.config.paths import with_locations_replaced

Settings = TypeVar("Settings")

STAGE_FOLDERS = {"sft": "1-sft", "reward": "2-reward"}
"""Within a pipeline's."""
_MADE_BY_A_RUN = re.compile(r"(?<![^/])(from_memory/[^/]+|1-sft/actor|2-reward/reward)$")


def is_stored_config(path: Path) -> bool:
    """Whether a run wrote it into its own folder."""
    return path.name == "config.yaml" and holds_a_run(path.parent)


def holds_a_run(folder: Path) -> bool:
    """Any one of its files may have been deleted. A project's folder may hold one of the same name."""
    logs = (folder / name for name in ("metrics.jsonl", "events.jsonl", "result.json"))
    has_logs = (folder / "reference.json").is_file() and any(map(Path.is_file, logs))
    return has_logs or any(folder.glob("checkpoints/step-*/manifest.json"))


@dataclass(frozen=True)
class Relocation:
    old: Path
    new: Path

    @classmethod
    def of(cls, folder: Path, stored: dict[str, Any]) -> "Relocation":
        """`stored` is the folder's config.yaml."""
        return cls(Path(str(stored.get("output_dir") or folder)).expanduser(), folder.resolve())

    def applied_to(self, settings: Settings) -> Settings:
        """To a config, or to settings as they were read."""
        return with_locations_replaced(settings, self.locate)

    def locate(self, name: str, location: str) -> str:
        """`name` is the setting's. A location that was not in the folder stays as it is."""
        path, is_stage = Path(location).expanduser(), self.new.name in STAGE_FOLDERS.values()
        moves = [(self.old, self.new), *[(self.old.parent, self.new.parent)] * is_stage]
        for old, new in moves:
            for inner, outer in ((path, old), (path.resolve(), old.resolve())):
                if not inner.is_relative_to(outer):
                    continue
                moved = new / inner.relative_to(outer)
                if moved.exists() or name == "tensorboard_dir":  # which is written to, not read
                    return str(moved)
        # Earlier releases resolved the links in every path but output_dir, and those links may be gone.
        if not path.exists() and (made := _MADE_BY_A_RUN.search(location)):
            moved = moves[-1][1] / made[0]
            if moved.exists() and moved.parent != self.new:  # a stage did not start from its own export
                return str(moved)
        return location
