"""One file of JSON lines for each suite, which several processes may append to."""

import json
from pathlib import Path
from typing import Any

Row = dict[str, Any]


def append(folder: Path, row: Row) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    with (folder / f"{row['suite']}.jsonl").open("ab", buffering=0) as file:
        file.write(json.dumps(row).encode() + b"\n")


def read(folder: Path, suite: str) -> list[Row]:
    """The latest row of each run."""
    file = folder / f"{suite}.jsonl"
    rows = map(json.loads, file.read_text().splitlines()) if file.exists() else []
    latest = {(row["overrides"], row["seed"], row["arm"]): row for row in rows}
    return [latest[key] for key in sorted(latest)]
