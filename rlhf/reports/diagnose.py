"""From a path to a diagnosis, by the first format that recognises the log."""

import re
from collections.abc import Callable
from pathlib import Path

from rlhf.core.errors import InputError, first_line
from rlhf.reports.diagnosis import Diagnosis
from rlhf.reports.formats import (
    dschat_log,
    openrlhf_log,
    progress_bars,
    run_folder,
    trainer_log,
    trainer_table,
    verl_log,
)
from rlhf.reports.formats.run_folder import METRICS
from rlhf.reports.log import LogFile

__all__ = ["Diagnosis", "diagnose"]

FORMATS: tuple[Callable[[LogFile], Diagnosis | None], ...] = (
    trainer_log.diagnose_state,
    run_folder.diagnose_metrics,
    dschat_log.diagnose_output,
    verl_log.diagnose_output,
    openrlhf_log.diagnose_output,
    openrlhf_log.diagnose_bars,
    trainer_log.diagnose_output,
    trainer_table.diagnose_table,
    progress_bars.diagnose_bars,
)
"""Each gives None for a file that is not its own. The strictest come first."""
READABLE = (
    "Give a run's folder or its metrics.jsonl, a trainer_state.json, or the output of transformers.Trainer, "
    "TRL, Unsloth, ms-swift, verl, OpenRLHF or DeepSpeed-Chat's step 3."
)


def diagnose(path: Path) -> Diagnosis:
    """Raises InputError for a log that cannot be read: that is no clean bill of health."""
    path = Path(path)
    try:
        if path.name == METRICS and path.is_file() and run_folder.is_run_folder(path.parent):
            path = path.parent
        if run_folder.is_run_folder(path):
            return run_folder.diagnose_folder(path)
        if path.is_dir():
            path = _log_in(path)
        if not path.is_file():
            raise InputError(f"{path} is not a file or a folder. {READABLE}")
        file = LogFile(path)
        for diagnose_format in FORMATS:
            if diagnosis := diagnose_format(file):
                return diagnosis
    except OSError as error:
        raise InputError(f"{path} cannot be read: {first_line(error)}") from error
    raise InputError(f"{path} holds no training steps in a known format. {READABLE}")


def _log_in(folder: Path) -> Path:
    """Where the other trainers leave their logs."""
    states = folder.glob("checkpoint-*/trainer_state.json")
    newest_first = sorted(states, key=lambda state: -int(re.sub(r"\D", "", state.parent.name) or 0))
    for candidate in (
        folder / "trainer_state.json",
        *newest_first,
        folder / "training.log",
        folder / METRICS,
    ):
        if candidate.is_file():
            return candidate
    raise InputError(f"{folder} holds no {METRICS}, trainer_state.json or training.log. {READABLE}")
