"""An RLHF PPO trainer that does not hand back a ruined model.

The names in `__all__` are the public API. Everything in a submodule may change between releases.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from rlhf.config import Config
    from rlhf.errors import InputError
    from rlhf.guards.callback import GuardCallback
    from rlhf.training.result import Result
    from rlhf.training.run import train

__all__ = ["Config", "GuardCallback", "InputError", "Result", "train"]

# Imported on first use, so that `rlhf --help` and `rlhf report` never load torch.
_HOMES = {
    "Config": "rlhf.config",
    "GuardCallback": "rlhf.guards.callback",
    "InputError": "rlhf.errors",
    "Result": "rlhf.training.result",
    "train": "rlhf.training.run",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'rlhf' has no attribute {name!r}")
    return getattr(import_module(_HOMES[name]), name)
