"""One of our runs, also while it is being written."""

import json
import math
from array import array
from collections.abc import Iterable, Iterator
from itertools import islice
from pathlib import Path
from typing import Any

from rlhf.config.yaml_file import read_settings
from rlhf.core.errors import InputError
from rlhf.core.findings import Event
from rlhf.reports.diagnosis import Diagnosis
from rlhf.reports.live import read_live
from rlhf.reports.log import Ending, Log, LogFile, Row, Rows, Sample, number, numbers
from rlhf.reports.outcome import before_and_after, gain_of, habits_table
from rlhf.reports.run_findings import diagnose_run
from rlhf.reports.verdict import has_gained
from rlhf.runs.pulse import read_stall

METRICS = "metrics.jsonl"
STATUSES = ("completed", "stopped", "degenerate", "interrupted")
OWN_COLUMNS = frozenset({"reward", "kl", "answer_tokens", "empty_share", "actor_loss", "critic_loss"})
SAMPLE_PLACES = 24
SAMPLE_LINES = 16
SAMPLE_BYTES = 2**17

Record = dict[str, Any]


def is_run_folder(folder: Path) -> bool:
    """A run that has made no step may have no metrics yet."""
    if (folder / METRICS).is_file():  # other trainers use this name too, and log a `loss`
        return (folder / "config.yaml").is_file() or '"loss"' not in next(
            LogFile(folder / METRICS).lines(), ""
        )
    others = ("result.json", "events.jsonl", "reference.json")
    return (folder / "config.yaml").is_file() and any((folder / name).is_file() for name in others)


def diagnose_folder(folder: Path) -> Diagnosis:
    notes: list[str] = []
    rows = _rows(folder / METRICS, notes)
    if not rows and not any((folder / name).is_file() for name in ("config.yaml", "result.json")):
        raise InputError(f"{folder / METRICS} holds no complete step, so there is nothing to diagnose.")
    events = [
        Event(record["step"], record["kind"], record["action"], str(record.get("message") or ""))
        for record in _records(folder / "events.jsonl", notes)
        if isinstance(record.get("kind"), str) and isinstance(record.get("action"), str)
    ]
    reference = numbers(_document(folder / "reference.json", notes))
    result, settings = _document(folder / "result.json", notes), _settings(folder / "config.yaml")
    evaluation = _evaluation(result, notes)
    stall = "" if result else read_stall(folder)
    is_live = rows and not result and not stall
    log = Log(
        folder,
        "rlhf run",
        rows,
        samples=_samples(folder / "samples.jsonl"),
        events=events,
        reference={name: value for name, value in reference.items() if math.isfinite(value)},
        ending=_ending(result, evaluation),
        guarded=(folder / "events.jsonl").is_file() or (folder / "reference.json").is_file(),
        evaluation=evaluation,
        settings=settings,
        live=read_live(folder, rows[-1].step, rows[-1].values.get("reward")) if is_live else None,
        stall=stall,
        notes=notes,
    )
    if log.guarded and log.ending is None and log.live is None and not stall:
        log.notes.append("There is no result.json: the run is still going, or was killed.")
    return diagnose_run(log)


def diagnose_metrics(file: LogFile) -> Diagnosis | None:
    """A metrics file under another name, away from its folder."""
    first = _record(next(file.lines(), ""))
    if first is None or not OWN_COLUMNS & first.keys() or "loss" in first:
        return None
    notes: list[str] = []
    return diagnose_run(Log(file.path, "rlhf metrics", _rows(file.path, notes), notes=notes))


def _rows(path: Path, notes: list[str]) -> Rows:
    rows = Rows(Row(record.pop("step"), numbers(record)) for record in _records(path, notes, required=True))
    if rows and OWN_COLUMNS.isdisjoint(rows.names) and not (path.parent / "config.yaml").is_file():
        raise InputError(f"{path} has no figures for any of {', '.join(sorted(OWN_COLUMNS))}.")
    return rows


def _records(path: Path, notes: list[str], *, required: bool = False) -> Iterator[Record]:
    if not path.is_file():
        return
    read, damaged = 0, array("q")
    for line_number, line in enumerate(LogFile(path).lines(), 1):
        if (record := _record(line)) is not None:
            read += 1
            yield record
        elif line.strip() and line.endswith("\n"):  # a line with no end is still being written
            damaged.append(line_number)
    if required and len(damaged) > read:
        raise InputError(f"{path}, line {damaged[0]}: expected a JSON object with a whole-number `step`.")
    if damaged:
        notes.append(f"{path.name}: {len(damaged):,} unreadable line(s) left out, from line {damaged[0]}.")


def _record(line: str | bytes) -> Record | None:
    try:
        record = json.loads(line)
    except (ValueError, RecursionError):
        return None
    if isinstance(record, dict) and isinstance(record.get("step"), int) and 0 <= record["step"] < 2**53:
        return record
    return None


def _document(path: Path, notes: list[str]) -> Record:
    if not path.is_file():
        return {}
    try:
        document = json.loads("".join(LogFile(path).lines()))
    except (ValueError, RecursionError):
        document = None
    if isinstance(document, dict):
        return document
    notes.append(f"{path.name} is not a JSON object and was left out.")
    return {}


def _ending(result: Record, evaluation: Record | None) -> Ending | None:
    if result.get("status") not in STATUSES:
        return None
    step, message = result.get("exported_step"), str(result.get("message") or "")
    warnings = result["warnings"] if isinstance(result.get("warnings"), list) else []
    kinds = tuple(str(each.get("kind")) for each in warnings if isinstance(each, dict))
    learned, exported = result.get("learned", has_gained(evaluation)), str(result.get("exported") or "")
    return Ending(
        result["status"], message, step if isinstance(step, int) else None, kinds, learned, exported
    )


def _evaluation(result: Record, notes: list[str]) -> Record | None:
    if not (evaluation := result.get("evaluation")):
        return None
    try:
        before_and_after(evaluation), gain_of(evaluation), habits_table(evaluation)
    except (LookupError, TypeError, ValueError, AttributeError):
        notes.append("The evaluation in result.json is not whole, and was left out.")
        return None
    return dict(evaluation)


def _settings(path: Path) -> Record:
    try:
        return read_settings(path)
    except InputError:
        return {}


def _samples(path: Path) -> list[Sample]:
    if not path.is_file():
        return []
    return [
        Sample(
            record["step"],
            str(record.get("prompt") or ""),
            record["answer"],
            number(record.get("reward")),
            record["columns"] if isinstance(record.get("columns"), dict) else {},
        )
        for record in map(_record, _spread_lines(path))
        if record is not None and isinstance(record.get("answer"), str)
    ]


def _spread_lines(path: Path) -> Iterable[bytes]:
    """All of a small file; of a large one, some lines from evenly spaced places, and its end."""
    tail = path.stat().st_size - SAMPLE_BYTES
    with path.open("rb") as file:
        if tail > SAMPLE_PLACES * SAMPLE_BYTES:
            for place in range(SAMPLE_PLACES):
                file.seek(max(file.tell(), tail * place // SAMPLE_PLACES))
                yield from islice(file, SAMPLE_LINES)  # the partial first line fails to parse
            file.seek(max(file.tell(), tail))
        yield from file
