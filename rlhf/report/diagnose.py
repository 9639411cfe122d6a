"""From a path to a diagnosis: picks the reader that understands the log, and the judge that goes with it."""

import re
import zlib
from dataclasses import replace
from pathlib import Path

from rlhf.errors import InputError, first_line
from rlhf.guards.findings import Finding
from rlhf.report.diagnosis import Diagnosis
from rlhf.report.dschat_log import read_dschat_log
from rlhf.report.episodes import Episode
from rlhf.report.judge_dschat import judge_dschat_log, with_answer_figures
from rlhf.report.judge_losses import judge_trainer_log
from rlhf.report.judge_run import judge_run
from rlhf.report.log import Log
from rlhf.report.run_folder import METRICS, is_run_folder, read_metrics_copy, read_run_folder
from rlhf.report.trainer_log import read_trainer_output, read_trainer_state

__all__ = ["Diagnosis", "diagnose"]

READABLE = (
    "Give a run's folder or its metrics.jsonl, the output of DeepSpeed-Chat's step 3, the output of "
    "transformers.Trainer, or a trainer_state.json."
)


def diagnose(path: Path) -> Diagnosis:
    """Raises InputError for a log that cannot be read: that is no clean bill of health."""
    path = Path(path)
    try:
        if path.name == METRICS and path.is_file():
            path = path.parent
        if path.is_dir():
            return _of_run(read_run_folder(path)) if is_run_folder(path) else _of_file(_log_in(path))
        if not path.is_file():
            raise InputError(f"{path} is not a file or a folder. {READABLE}")
        return _of_file(path)
    except (OSError, EOFError, zlib.error) as error:
        raise InputError(f"{path} cannot be read: {first_line(error)}") from error


def _log_in(folder: Path) -> Path:
    """Where the other trainers leave their logs."""
    states = folder.glob("checkpoint-*/trainer_state.json")
    newest_first = sorted(states, key=lambda state: -int(re.sub(r"\D", "", state.parent.name) or 0))
    for candidate in (folder / "trainer_state.json", *newest_first, folder / "training.log"):
        if candidate.is_file():
            return candidate
    raise InputError(f"{folder} holds no {METRICS}, trainer_state.json or training.log. {READABLE}")


def _of_file(path: Path) -> Diagnosis:
    if log := read_trainer_state(path):
        return _of_episodes(log, judge_trainer_log(log))
    if log := read_metrics_copy(path):
        return _of_run(log)
    if log := read_dschat_log(path):
        if not log.samples:
            unseen = "The log holds no answers, so a collapse could go unseen: train with --print_answers."
            log = replace(log, notes=[*log.notes, unseen])
        log = with_answer_figures(log)
        return _of_episodes(log, judge_dschat_log(log))
    if log := read_trainer_output(path):
        return _of_episodes(log, judge_trainer_log(log))
    raise InputError(f"{path} holds no training steps in a known format. {READABLE}")


def _of_run(log: Log) -> Diagnosis:
    findings, degenerate = judge_run(log)
    if log.guarded and log.ending is None:
        log = replace(
            log, notes=[*log.notes, "There is no result.json: the run is still going, or was killed."]
        )
    return Diagnosis(log, _in_order(findings), degenerate)


def _of_episodes(log: Log, episodes: list[Episode]) -> Diagnosis:
    findings = _in_order([episode.finding for episode in episodes])
    return Diagnosis(log, findings, any(episode.fatal for episode in episodes))


def _in_order(findings: list[Finding]) -> list[Finding]:
    return sorted(findings, key=lambda finding: finding.step)
