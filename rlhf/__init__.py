"""An RLHF PPO trainer that does not hand back a ruined model.

The names in `__all__` are the public API. Everything in a submodule may change between releases.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from rlhf.compat.callback import GuardCallback
    from rlhf.config import Config
    from rlhf.core.errors import InputError
    from rlhf.loop.result import Result
    from rlhf.tasks.train import train

__all__ = ["Config", "GuardCallback", "InputError", "Result", "train"]

# Imported on first use, so that `rlhf --help` and `rlhf report` never load torch.
_HOMES = {
    "Config": "rlhf.config",
    "GuardCallback": "rlhf.compat.callback",
    "InputError": "rlhf.core.errors",
    "Result": "rlhf.loop.result",
    "train": "rlhf.tasks.train",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'rlhf' has no attribute {name!r}")
    return getattr(import_module(_HOMES[name]), name)
