"""Trains one task with GRPO, and keeps the record of each run in a folder."""

import json
import shutil
import time
import zlib
from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any

import rlhf
from benchmarks.verifiable.accuracy import Measured, measure
from benchmarks.verifiable.start import build
from benchmarks.verifiable.task import Task

ARMS = ("guarded", "unguarded")
GROUP_SIZE = 8

Record = dict[str, Any]


def starting_model(task: Task, folder: Path) -> tuple[Path, Measured]:
    """Builds and measures it, unless `folder` already holds it."""
    model = folder / task.name / "start"
    # Written last, so that a build which was cut short is done again.
    figures = model / "measured.json"
    if not figures.exists():
        build(task, model)
        figures.write_text(json.dumps(asdict(measure(task, model))))
    return model, Measured(**json.loads(figures.read_text()))


def config(task: Task, model: Path, output_dir: Path, seed: int, arm: str) -> rlhf.Config:
    """The KL, the floor and the guards keep their defaults."""
    prompts, _ = task.split()
    settings = {
        "output_dir": str(output_dir),
        "seed": seed,
        "algorithm": "grpo",
        "actor": {"model": str(model), "learning_rate": task.learning_rate},
        "reward": {"function": "benchmarks.verifiable.tasks:reward"},
        "data": {"path": [{"prompt": prompt, "task": task.name} for prompt in prompts]},
        "generation": {"max_answer_tokens": task.max_answer_tokens},
        "train": {"steps": task.steps, "batch_size": task.batch_size},
        "group": {"size": GROUP_SIZE},
        "guards": {"enabled": {"guarded": True, "unguarded": False}[arm]},
    }
    return rlhf.Config(**settings)


def records(folder: Path) -> list[Record]:
    path = folder / "results.jsonl"
    return [json.loads(line) for line in path.read_text().splitlines()] if path.exists() else []


def run(task: Task, folder: Path, seed: int, arm: str, overrides: Sequence[str] = ()) -> Record:
    """The record of this run, which is trained only if `folder` does not hold it yet."""
    variant = f"-{zlib.crc32(json.dumps(list(overrides)).encode()):08x}" if overrides else ""
    name = f"{task.name}/{arm}-{seed}{variant}"
    for record in records(folder):
        if record["folder"] == name:
            return record
    model, before = starting_model(task, folder)
    # A folder with no record is from a run that was cut short.
    shutil.rmtree(folder / name, ignore_errors=True)
    began = time.process_time()
    result = rlhf.train(
        config(task, model, folder / name, seed, arm), overrides=list(overrides), progress=False
    )
    seconds = time.process_time() - began
    if result.status == "interrupted":
        raise SystemExit(result.exit_code)
    after = None if result.exported_step is None else measure(task, folder / name / "actor")
    record = {
        "task": task.name,
        "seed": seed,
        "arm": arm,
        "overrides": list(overrides),
        "folder": name,
        "accuracy_before": before.accuracy,
        "accuracy_after": after.accuracy if after else None,
        "tokens_before": before.mean_tokens,
        "tokens_after": after.mean_tokens if after else None,
        "exit_code": result.exit_code,
        "steps": result.steps,
        "exported_step": result.exported_step,
        "message": result.message,
        "events": [f"{event.step} {event.kind} {event.action}" for event in result.events],
        "seconds": round(seconds, 1),
        "answers": after.answers if after else [],
    }
    with (folder / "results.jsonl").open("a") as file:
        file.write(json.dumps(record) + "\n")
    return record
