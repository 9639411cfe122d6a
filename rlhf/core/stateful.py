"""Whatever changes during a run, so that resume and rollback are one walk over a list."""

from dataclasses import asdict
from typing import Any, Protocol


class Stateful(Protocol):
    def state_dict(self) -> Any:
        """As `runs/format.py` lays it out."""
        ...

    def load_state_dict(self, state: Any) -> None: ...


class StatefulFields:
    """For a flat dataclass whose fields are named as they are stored."""

    def state_dict(self: Any) -> dict[str, Any]:
        return asdict(self)

    def load_state_dict(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
