import json
import subprocess
import sys

import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from rlhf.config.schema import LogConfig
from rlhf.core.errors import InputError, StorageError
from rlhf.runs.trackers import Trackers, check_trackers

SAMPLE = {"prompt": "2+2?", "answer": "<b>4", "reward": 1, "rewards": {"right": 1}, "columns": {"answer": 4}}


def curves(folder):
    events = EventAccumulator(str(folder)).Reload()
    return {tag: [(e.step, e.value) for e in events.Scalars(tag)] for tag in events.Tags()["scalars"]}


def test_numbers_reach_tensorboard_before_it_is_closed(tmp_path):
    trackers = Trackers(LogConfig(tensorboard=True), tmp_path, {}, 0)
    trackers.log({"step": 1, "reward/style": -1.5, "actor_loss": 0.25, "critic_loss": None, "note": "text"})
    trackers.log({"step": 2, "actor_loss": 0.5, "critic_loss": 2.0, "updates": 4})
    assert curves(tmp_path / "tensorboard") == {
        "reward/style": [(1, -1.5)],
        "actor_loss": [(1, 0.25), (2, 0.5)],
        "actor_loss_sum": [(1, 0.25), (2, 2.0)],
        "critic_loss": [(2, 2.0)],
        "critic_loss_sum": [(2, 8.0)],
        "updates": [(2, 4.0)],
    }
    trackers.close()


def test_answers_reach_tensorboard_as_a_table_of_text(tmp_path):
    trackers = Trackers(LogConfig(tensorboard=True), tmp_path, {}, 0)
    for step in range(1, 12):
        trackers.log({"step": step}, [SAMPLE])
    trackers.close()
    tables = EventAccumulator(str(tmp_path / "tensorboard")).Reload().Tensors("samples/text_summary")
    assert [table.step for table in tables] == [1, 10]
    table = tables[0].tensor_proto.string_val[0].decode()
    assert all(cell in table for cell in ("reward/right", "data/answer", "&lt;b&gt;4"))


def test_a_resumed_run_replaces_the_steps_after_its_checkpoint(tmp_path):
    config = LogConfig(tensorboard=True, tensorboard_dir=tmp_path / "board")
    for start_step, steps, reward in [(0, [1, 2, 3, 4], 1.0), (2, [3], 5.0)]:
        trackers = Trackers(config, tmp_path, {}, start_step)
        for step in steps:
            trackers.log({"step": step, "reward": reward})
        trackers.close()
    assert curves(tmp_path / "board") == {"reward": [(1, 1.0), (2, 1.0), (3, 5.0)]}


def test_an_unusable_folder_names_the_setting(tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(StorageError, match=r"log\.tensorboard_dir"):
        Trackers(LogConfig(tensorboard=True, tensorboard_dir=tmp_path / "file/board"), tmp_path, {}, 0)


def test_trackers_that_are_off_are_not_imported(tmp_path):
    code = (
        "import sys, pathlib, rlhf.runs.trackers as t\n"
        "t.Trackers(t.LogConfig(), pathlib.Path(sys.argv[1]), {}, 0).log({'step': 1, 'reward': 1.0})\n"
        "assert not {'tensorboard', 'wandb', 'torch'} & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-c", code, tmp_path], check=True)
    assert list(tmp_path.iterdir()) == []


def test_a_missing_wandb_names_the_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "wandb", None)
    check_trackers(LogConfig())
    with pytest.raises(InputError, match=r"guarded-rlhf\[wandb\]"):
        check_trackers(LogConfig(wandb_project="ppo"))


def test_wandb_records_a_run_offline(tmp_path, monkeypatch):
    monkeypatch.setenv("WANDB_MODE", "offline")
    monkeypatch.setenv("WANDB_ERROR_REPORTING", "false")
    for folder in ("CONFIG", "CACHE", "DATA"):
        monkeypatch.setenv(f"WANDB_{folder}_DIR", str(tmp_path / folder))
    wandb = pytest.importorskip("wandb")
    settings = {"seed": 7, "sum": [{"url": "http://me:hunter2@127.0.0.1/score?key=hunter2"}]}
    trackers = Trackers(LogConfig(wandb_project="ppo"), tmp_path, settings, 0)
    assert wandb.run.config["sum"] == [{"url": "http://127.0.0.1/score"}]
    trackers.log({"step": 2, "reward": 0.5})
    trackers.log({"step": 1, "reward": 0.8125, "kl": None}, [SAMPLE])
    assert (wandb.run.project, wandb.run.config["seed"]) == ("ppo", 7)
    trackers.close()
    wandb.teardown()
    (record,) = tmp_path.glob("wandb/offline-run-*/*.wandb")
    assert b"0.8125" in record.read_bytes()
    (table,) = tmp_path.glob("wandb/offline-run-*/files/media/table/samples*")
    assert json.loads(table.read_text())["data"] == [["2+2?", "<b>4", 1, 1, "4"]]
