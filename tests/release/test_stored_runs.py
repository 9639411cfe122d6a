"""Runs that the releases wrote still open, and go on as they did under them."""

import json
import shutil

import pytest
import torch
from safetensors.torch import load_file

from tests.release.stored_runs import (
    RUNS,
    STORED,
    STORED_STEPS,
    command,
    evaluate,
    python,
    resume,
    rows,
    unpack,
)

ROUNDING = 1e-4
"""CPUs differ in the order of their sums."""
TOLERANCE = {"lora": ROUNDING, "full": 5e-3}
"""The release let the KL coefficient fall while tightened, by 0.2% in the full run. Its weights move 0.17."""


@pytest.fixture
def folder(tmp_path):
    return unpack(tmp_path)


def assert_holds(found, released, where, tolerance=ROUNDING):
    """A later version may add keys, and reword messages. Its probes take other prompts."""
    if isinstance(released, dict):
        for key in (key for key in released if key != "message" and not key.startswith("probe/")):
            assert_holds(found[key], released[key], f"{where}.{key}", tolerance)
    elif isinstance(released, list):
        assert len(found) == len(released), where
        for index, value in enumerate(released):
            assert_holds(found[index], value, f"{where}[{index}]", tolerance)
    elif isinstance(released, float):
        assert found == pytest.approx(released, rel=tolerance, abs=tolerance), where
    else:
        assert found == released, where


@pytest.mark.parametrize("run", RUNS)
def test_a_resume_makes_the_steps_that_the_release_made(folder, run):
    resume(folder, run)
    expected = STORED / "expected" / run
    for log in ("metrics", "samples", "events"):
        released = rows(STORED / run, log) + rows(expected, log)
        # The judge now refuses the full run's last weights, which loop: its events follow the released ones.
        found = rows(folder / run, log)[: len(released) if log == "events" else None]
        assert_holds(found, released, log, TOLERANCE[run])
    last = load_file(max((folder / run / "checkpoints").iterdir()) / "tensors-00000.safetensors")
    for export, field in (("actor", "weight"), ("actor_ema", "ema")) if run == "full" else (("actor", None),):
        prefix = f"actor/{field}/transformer."
        weights = {name.removeprefix(prefix): last[name] for name in last if name.startswith(prefix)}
        weights = weights if field else load_file(folder / run / export / "model.safetensors")
        released = load_file(expected / f"{export}.safetensors")
        torch.testing.assert_close(weights, released, rtol=0, atol=TOLERANCE[run])


@pytest.mark.parametrize("run", RUNS)
def test_an_evaluation_gives_the_releases_figures(folder, run):
    released = json.loads((STORED / "expected" / run / "eval.json").read_text())
    assert_holds(evaluate(folder, run), released, "eval")


def test_a_run_that_was_stored_while_tightened_goes_on_from_there(folder):
    """Release 057eb41 tightened at step 44, and was interrupted at 46. Its sound weights are of step 36."""
    python(folder, "-m", "rlhf", "train", "tightened/config.yaml", "--resume")
    steps = rows(folder / "tightened", "metrics")
    released = json.loads((STORED / "expected" / "tightened.json").read_text())
    assert steps[:46] == rows(STORED / "tightened", "metrics") and len(steps) == 60
    for name in ("reward", "kl", "entropy", "tightness", "kl_coefficient", "learning_rate"):
        assert_holds(steps[46][name], released[name], name)
    assert json.loads((folder / "tightened" / "result.json").read_text())["exported_step"] >= 36


def test_a_run_that_was_stored_while_tightened_still_has_its_sound_weights(folder):
    python(folder, "-m", "rlhf", "train", "tightened/config.yaml", "--resume", "actor.learning_rate=1e30")
    first = next(event for event in rows(folder / "tightened", "events") if event["action"] == "rollback")
    assert first["step"] > 46 and "Back to the weights of step 36" in first["message"]


def test_a_copy_of_a_released_run_goes_on_by_itself(folder):
    shutil.copytree(folder / "lora", folder / "copy")
    resume(folder, "copy")
    assert rows(folder / "lora", "metrics") == rows(STORED / "lora", "metrics")
    assert_holds(
        rows(folder / "copy", "metrics")[STORED_STEPS:],
        rows(STORED / "expected" / "lora", "metrics"),
        "metrics",
    )


def test_a_report_shows_the_runs_events_and_answers(folder):
    report = json.loads(command(folder, "report", "full", "--json"))
    assert (report["status"], report["last_step"]) == ("completed", STORED_STEPS)
    found = {(finding["kind"], finding["step"]) for finding in report["findings"]}
    assert found == {("reward_prefers_degenerate", 0), ("kl_blowup", 3), ("repetition", 4), ("no_stop", 4)}
    page = (folder / "full" / "report.html").read_text(encoding="utf-8")
    assert "rollback" in page
    last = [row for row in rows(folder / "full", "samples") if row["step"] == STORED_STEPS]
    assert last[0]["answer"].strip() in page
