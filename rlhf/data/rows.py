"""What every reader yields, and the tally of what it passes over."""

from collections import Counter
from typing import Any, NamedTuple


class Row(NamedTuple):
    place: str
    """For messages, such as `prompts.csv, line 7`."""
    values: dict[str, Any]


class Notes:
    """What the user should know about how a source was read."""

    def __init__(self) -> None:
        self._remarks: list[str] = []
        self._counts: Counter[str] = Counter()
        self._first_places: dict[str, str] = {}

    def add(self, remark: str) -> None:
        self._remarks.append(remark)

    def count(self, event: str, place: str) -> None:
        """`event` holds `{rows}` where the count belongs."""
        self._counts[event] += 1
        self._first_places.setdefault(event, place)

    def lines(self) -> list[str]:
        lines = list(self._remarks)
        for event, count in self._counts.items():
            rows, first = ("1 row", "") if count == 1 else (f"{count:,} rows", "first: ")
            lines.append(f"{event.replace('{rows}', rows, 1)} ({first}{self._first_places[event]}).")
        return lines
