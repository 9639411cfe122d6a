"""Runs an entry in a fresh process, times it, measures its weights, and keeps the record."""

import json
import shutil
import subprocess
import sys
import time
import zlib
from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any

import torch

from benchmarks.race.entry import Entry
from benchmarks.race.measuring import measure
from benchmarks.race.tasks import Task
from benchmarks.verifiable.runs import starting_model
from benchmarks.verifiable.tasks import TASKS as TINY_TASKS

SIDES = ("ours", "trl")

Record = dict[str, Any]


def records(folder: Path) -> list[Record]:
    path = folder / "race.jsonl"
    return [json.loads(line) for line in path.read_text().splitlines()] if path.exists() else []


def start_of(task: Task, folder: Path) -> dict[str, Any]:
    """The starting model's figures."""
    path = folder / task.name / "start.json"
    if not path.exists():
        if task.model is None:
            starting_model(TINY_TASKS[task.name], folder)
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(json.dumps(measure(task, task.start(folder), None)))
    return json.loads(path.read_text())


def run(
    task: Task, folder: Path, side: str, seed: int, steps: int, overrides: Sequence[str], only_last: bool
) -> Record:
    """The record of this run, which is trained only if `folder` does not hold it yet."""
    threads = torch.get_num_threads()
    variant = zlib.crc32(json.dumps([steps, threads, *overrides]).encode())
    name = f"{task.name}/{side}-{seed}-{variant:08x}"
    for record in records(folder):
        if record["folder"] == name:
            return record
    before = start_of(task, folder)["reward"]
    # A folder with no record is from a run that was cut short.
    shutil.rmtree(folder / name, ignore_errors=True)
    (folder / name).mkdir()
    entry = Entry(task.name, task.start(folder), str(folder / name), seed, steps, list(overrides))
    command = [sys.executable, "-m", f"benchmarks.race.with_{side}", json.dumps(asdict(entry))]
    with (folder / name / "output.txt").open("w") as output:
        began = time.time()
        subprocess.run(command, stdout=output, stderr=subprocess.STDOUT, check=True)
        seconds = time.time() - began
    marks = map(json.loads, (folder / name / "marks.jsonl").read_text().splitlines())
    times = {mark["step"]: mark["time"] - began for mark in marks}
    # Each point is charged the ending too, as if the process had stopped there.
    ending = seconds - max(times.values(), default=seconds)
    due = {} if only_last else {step: at + ending for step, at in times.items()}
    curve = [
        {"step": step, "answers_sampled": step * task.batch_size, "seconds": round(at, 1)}
        | measure(task, entry.model, entry.weights(step))
        for step, at in (due | {steps: seconds}).items()
    ]
    record = {"task": task.name, "side": side, "seed": seed, "steps": steps, "threads": threads}
    record |= {"overrides": list(overrides), "folder": name, "before": before, "ending": round(ending, 1)}
    record |= {"curve": curve, "events": _events(folder / name / "run" / "events.jsonl")}
    with (folder / "race.jsonl").open("a") as file:
        print(json.dumps(record), file=file)
    return record


def _events(path: Path) -> list[str]:
    events = map(json.loads, path.read_text().splitlines() if path.exists() else [])
    return [f"{event['step']} {event['kind']} {event['action']}" for event in events]
