"""An RLHF trainer that does not hand back a ruined model.

The names in `__all__` are the public API. Everything in a submodule may change between releases.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from rlhf.core.importing import collector_paused

if TYPE_CHECKING:
    from rlhf.api.demonstration import demo
    from rlhf.api.logs import compare, report
    from rlhf.api.models import audit, eval, export, generate
    from rlhf.api.training import check, pipeline, reward, sft, train
    from rlhf.compat.callback import GuardCallback
    from rlhf.config import Config
    from rlhf.core.errors import InputError
    from rlhf.loop.result import Result

__all__ = [
    "Config",
    "GuardCallback",
    "InputError",
    "Result",
    "audit",
    "check",
    "compare",
    "demo",
    "eval",
    "export",
    "generate",
    "pipeline",
    "report",
    "reward",
    "sft",
    "train",
]

# Imported on first use, so that `rlhf --help` and `rlhf report` never load torch.
_HOMES = {
    "Config": "rlhf.config",
    "GuardCallback": "rlhf.compat.callback",
    "InputError": "rlhf.core.errors",
    "Result": "rlhf.loop.result",
    "demo": "rlhf.api.demonstration",
    **dict.fromkeys(("compare", "report"), "rlhf.api.logs"),
    **dict.fromkeys(("audit", "eval", "export", "generate"), "rlhf.api.models"),
    **dict.fromkeys(("check", "pipeline", "reward", "sft", "train"), "rlhf.api.training"),
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'rlhf' has no attribute {name!r}")
    with collector_paused():
        return getattr(import_module(_HOMES[name]), name)


def __dir__() -> list[str]:
    return [*globals(), *__all__]
