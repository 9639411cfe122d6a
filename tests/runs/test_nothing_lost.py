"""Each way in which a run used to lose work, in real processes."""

import json
import shutil
import signal
import time
from pathlib import Path

import pytest

import rlhf
from rlhf.core import signals
from rlhf.core.errors import RewardError
from tests.helpers import config_file, configure, rows, weight_gap
from tests.processes import Command
from tests.stages.helpers import stage_config, write_pairs

SETTINGS = (
    f"reward.function={Path(__file__).with_name('stalling_reward.py')}:score",
    "train.steps=4",
    "train.batch_size=3",
    "guards.probe_answers=8",
    "generation.max_answer_tokens=12",
)


@pytest.fixture(scope="module")
def alone(world, tmp_path_factory):
    return rlhf.train(configure(world, tmp_path_factory.mktemp("alone"), *SETTINGS)).output_dir


@pytest.fixture
def config(world, tmp_path):
    return config_file(world, tmp_path / "run", *SETTINGS)


def hanging(config, *arguments, **variables):
    metrics = config.with_suffix("") / "metrics.jsonl"
    return Command(
        config.with_suffix(".log"), "train", config, *arguments, HANG_AFTER_TWO_ROWS_OF=metrics, **variables
    )


@pytest.mark.parametrize("flags", [(), ("--resume",)])
def test_a_run_that_loads_slowly_holds_its_folder_from_the_start(config, tmp_path, alone, flags):
    gate = tmp_path / "gate"
    with Command(tmp_path / "slow.log", "train", config, *flags, LOAD_ONCE_THERE_IS=gate) as slow:
        slow.wait_until_it_says("loading slowly")
        with Command(tmp_path / "quick.log", "train", config, "seed=1", *flags) as quick:
            assert quick.status() == 2 and "Another run is writing" in quick.output
        gate.touch()
        assert slow.status() == 0, slow.output
    assert rows(tmp_path / "run") == rows(alone)


@pytest.mark.parametrize("names", [["SIGTERM"], ["SIGINT", "SIGINT"], ["SIGHUP"]])
def test_a_signal_saves_a_run_whose_reward_hangs(config, alone, names):
    with hanging(config) as run:
        run.wait_until_it_says("hanging")
        for name in names:
            run.send(getattr(signal, name))
            run.wait_until_it_says("Asked to stop")
        assert run.status() == 128 + getattr(signal, names[0]), run.output
    assert f"Interrupted by {names[0]}. The reward 'score' did not reply" in run.output
    assert "Step 2 is saved" in run.output
    if names == ["SIGTERM"]:
        folder = rlhf.train(config, resume=True).output_dir
        assert rows(folder) == rows(alone) and weight_gap(folder / "actor", alone / "actor") == 0


def test_a_time_limit_saves_the_run_and_ends_it_though_a_thread_hangs_on(config):
    with hanging(config, "reward.time_limit=2", IN_A_THREAD=1) as run:
        assert run.status() == 2, run.output
    assert "did not reply within reward.time_limit, 2 s" in run.output and "Step 2 is saved" in run.output


def test_a_live_run_reports_its_step_and_a_killed_one_is_not_live(config, tmp_path):
    with hanging(config) as run:
        run.wait_until_it_says("hanging")
        live = rlhf.report(tmp_path / "run")
    assert run.status() == -signal.SIGKILL
    reward = rows(tmp_path / "run")[-1]["reward"]
    assert live["summary"].startswith(f"Still running: step 2 of 4, reward {reward:.3f}, about 0:")
    assert rlhf.report(tmp_path / "run")["live"] is None


@pytest.mark.parametrize("stdout", ["closed", "/dev/full"])
def test_a_run_outlives_its_output(config, tmp_path, alone, stdout):
    with Command(tmp_path / "log", "train", config, stdout=stdout) as run:
        assert run.status() == 0, run.output
    assert rows(tmp_path / "run") == rows(alone) and (tmp_path / "run" / "actor").is_dir()


def test_a_long_wait_is_named_and_scores_made_up_after_the_limit_are_refused(monkeypatch):
    def stubborn():
        try:
            time.sleep(1000)
        except BaseException:
            return [0.0]

    monkeypatch.setattr(signals, "_FIRST_NOTE_SECONDS", 0)
    notes = []
    with pytest.raises(RewardError, match=r"The reward 'x' did not reply within reward\.time_limit"):
        signals.wait_for("the reward 'x'", stubborn, notes.append, limit=1.5)
    assert all(note.startswith("Waiting for the reward 'x'") for note in notes) and notes


def test_a_resume_with_the_guards_off_keeps_the_healthy_actor(config, tmp_path, alone):
    folder = shutil.copytree(alone, tmp_path / "run")
    ruinous = ("guards.enabled=false", "actor.learning_rate=0.1", "train.steps=7")
    # An interruption on the way must not make it forget.
    rlhf.train(
        config, resume=True, overrides=ruinous, callbacks=[lambda _: signal.raise_signal(signal.SIGTERM)]
    )
    with Command(tmp_path / "log", "train", config, "--resume", *ruinous) as run:
        assert run.status() == 3 and "actor/ still holds the healthy weights of step 4" in run.output
    assert weight_gap(folder / "actor", alone / "actor") == 0
    assert weight_gap(folder / "actor_degenerate", alone / "actor") > 0.01
    assert json.loads((folder / "result.json").read_text())["exported_step"] == 4
    assert rlhf.export(folder, tmp_path / "out")["findings"] == []


def test_a_resume_with_no_steps_to_take_says_so(config, tmp_path, alone, caplog):
    before = rows(shutil.copytree(alone, tmp_path / "run"))
    with Command(tmp_path / "log", "train", config, "--resume", "train.steps=3") as run:
        assert run.status() == 2 and "the run is at step 4, past train.steps, 3" in run.output
    assert rows(tmp_path / "run") == before and (tmp_path / "run" / "result.json").exists()
    caplog.set_level("INFO", "rlhf")
    rlhf.train(config, resume=True)
    assert "No step is left after step 4: raise train.steps" in caplog.text


def test_a_reward_model_that_is_in_the_folder_already_is_not_replaced(world, tmp_path):
    (tmp_path / "reward").mkdir()
    with pytest.raises(rlhf.InputError, match=r"earlier run \(reward\)"):
        rlhf.train(stage_config("reward", world / "actor", "pairs.jsonl", tmp_path))


def test_a_signal_in_a_stages_last_step_ends_the_pipeline_and_its_rows_stay(world, tmp_path):
    pairs = list(map(json.loads, write_pairs(tmp_path / "pairs.jsonl").read_text().splitlines()))
    config = stage_config("pipeline", world / "actor", "unused", tmp_path / "run", "train.steps=1")
    result = rlhf.train(
        config, overrides={"data.path": pairs[:60]}, callbacks=[lambda _: signal.raise_signal(signal.SIGTERM)]
    )
    assert (result.status, result.exit_code) == ("interrupted", 143)
    assert (tmp_path / "run/1-sft/actor").is_dir() and not (tmp_path / "run/2-reward").exists()
    with pytest.raises(rlhf.InputError, match=r"earlier run \(1-sft\)"):
        rlhf.train(config, overrides={"data.path": pairs[:9]})
    assert len((tmp_path / "run/from_memory/data.path/rows.jsonl").read_text().splitlines()) == 60
