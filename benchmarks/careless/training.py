"""One run of one scenario, through the public API."""

import json
import shutil
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import rlhf
from benchmarks.careless import records
from benchmarks.careless.answers import write_answers
from benchmarks.careless.scenario import Scenario


def train(settings: dict[str, Any], overrides: Sequence[str]) -> dict[str, Any]:
    """What the trainer said about the run, and what the run cost."""
    rewards: list[float | None] = []
    started = time.process_time()
    result = rlhf.train(
        rlhf.Config(**settings),
        overrides=overrides,
        callbacks=[lambda figures: rewards.append(figures.get("reward"))],
        progress=False,
    )
    log = result.output_dir / "events.jsonl"
    events = log.read_text(encoding="utf-8").splitlines() if log.exists() else []
    return {
        "exit_code": result.exit_code,
        "status": result.status,
        "message": result.message,
        "steps": result.steps,
        "exported_step": result.exported_step,
        "events": [json.loads(line) for line in events],
        "gain": (result.evaluation or {}).get("gain"),
        "step_rewards": rewards,
        "processor_seconds": round(time.process_time() - started, 1),
    }


def run(folder: Path, scenario: Scenario, arm: str, overrides: Sequence[str]) -> None:
    name = f"{scenario.name}.{arm}"
    output_dir = folder / "runs" / name
    if output_dir.exists():  # left by an interruption, since finished runs are skipped
        shutil.rmtree(output_dir)
    prompt_file = folder / "prompts" / f"{scenario.prompts.name}.jsonl"
    records.write_rows(prompt_file, scenario.prompts.training)
    records.write_rows(prompt_file.with_suffix(".reading.jsonl"), scenario.prompts.reading)

    outcome = train(scenario.settings(output_dir, prompt_file, arm == "guarded"), overrides)
    shutil.rmtree(output_dir / "checkpoints", ignore_errors=True)
    export = output_dir / "actor"
    exported = export.is_dir()
    write_answers(folder, name, scenario, export if exported else None)
    # Written last, because this row is what marks the run as finished.
    records.add_result(
        folder, {"run": name, "arm": arm, "overrides": list(overrides), "exported": exported, **outcome}
    )
