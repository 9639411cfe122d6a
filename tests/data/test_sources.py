import subprocess
import sys

import datasets
import pytest
from pydantic import ValidationError

from rlhf.config.data import DataConfig
from rlhf.core.errors import InputError
from rlhf.data.prompts import check_sources
from tests.data.helpers import load, numbered, texts, write_jsonl

CARD = """---
configs:
- config_name: main
  data_files:
  - {split: train, path: one.jsonl}
  - {split: test, path: two.jsonl}
---
"""


def test_saved_dataset(tmp_path):
    parts = {name: datasets.Dataset.from_list(numbered(2, name)) for name in ("train", "test")}
    datasets.DatasetDict(parts).save_to_disk(tmp_path)
    assert texts(load(tmp_path).train) == ["train0", "train1"]
    assert (
        texts(load(tmp_path, split="test").train)
        == texts(load(tmp_path / "test").train)
        == ["test0", "test1"]
    )
    with pytest.raises(InputError, match=r"no split 'dev'\. It has train, test"):
        check_sources(DataConfig(path=tmp_path, split="dev"))


def test_repository_with_configs_and_splits(tmp_path, monkeypatch):
    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path / "cache")
    monkeypatch.setattr(datasets.config, "HF_HUB_OFFLINE", True)
    folder = tmp_path / "repository"
    write_jsonl(folder / "one.jsonl", numbered(2))
    write_jsonl(folder / "two.jsonl", numbered(3, "q"))
    (folder / "README.md").write_text(CARD)
    assert texts(load(folder, name="main").train) == ["p0", "p1"]
    assert texts(load(folder, name="main", split="test[:2]").train) == ["q0", "q1"]
    with pytest.raises(InputError, match="'other' not found"):
        load(folder, name="other")


def test_a_hub_id_is_fetched_only_on_loading(monkeypatch):
    calls = []

    def fetch(path, name, split):
        calls.append((path, name, split))
        if path != "someone/prompts":
            raise ConnectionError("no such dataset")
        return datasets.Dataset.from_list(numbered(1))

    monkeypatch.setattr(datasets, "load_dataset", fetch)
    check_sources(DataConfig(path="someone/prompts"))
    assert texts(load("someone/prompts", name="main", split="test").train) == ["p0"]
    assert calls == [("someone/prompts", "main", "test")]
    with pytest.raises(InputError, match="someone/else: no such dataset"):
        load("someone/else")


@pytest.mark.parametrize(
    ("names", "split", "expected"),
    [
        (["b", "a", ".hidden/c"], None, ["a", "b"]),
        (["train-1", "train-0", "test"], None, ["train-0", "train-1"]),
        (["train/a", "test/a", "latest"], "test", ["test/a"]),
        (["prompts", "test"], None, ["prompts"]),
        (["test"], None, ["test"]),
    ],
)
def test_folder_of_files(tmp_path, names, split, expected):
    for name in names:
        write_jsonl(tmp_path / f"{name}.jsonl", [{"prompt": name}])
    assert texts(load(tmp_path, split=split).train) == expected


def test_check_sources_names_what_is_wrong(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_jsonl(tmp_path / "prompts.jsonl", numbered(1))
    (tmp_path / "empty").mkdir()
    for settings, message in [
        ({"path": "promts.jsonl"}, "Did you mean prompts.jsonl"),
        ({"path": "local/jsonfile"}, "no file or folder data/train.json"),
        ({"path": "empty"}, "holds no JSONL"),
        ({"path": "prompts.jsonl", "column": "task"}, "no column 'task'. The columns are 'prompt'"),
    ]:
        with pytest.raises(InputError, match=message):
            check_sources(DataConfig(**settings))


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"path": []}, "the list is empty"),
        ({"path": [{"path": "a", "wieght": 2}]}, "did you mean 'weight'"),
        ({"encoding": "klingon"}, "not an encoding"),
        ({"deepspeed_chat_split": "2,4"}, "three shares"),
        ({"deepspeed_chat_split": "0,0,0"}, "three shares"),
    ],
)
def test_bad_settings(settings, message):
    with pytest.raises(ValidationError, match=message) as refusal:
        DataConfig(**{"path": "a", **settings})
    assert refusal.value.error_count() == 1


def test_importing_is_light():
    code = (
        "import sys, rlhf.data.prompts, rlhf.data.pretrain; print({'torch', 'datasets'} & set(sys.modules))"
    )
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "set()"
