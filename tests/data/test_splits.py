from collections import Counter

import numpy as np
import pytest

from rlhf.data import splits
from rlhf.data.order import PromptOrder
from tests.data.helpers import load, numbered, texts, write_jsonl


def test_held_out_follows_the_seed_and_shares_no_text(tmp_path):
    path = write_jsonl(tmp_path / "p.jsonl", numbered(50) * 2)
    first, again, other = (load(path, seed=seed, held_out=0.2) for seed in (1, 1, 2))
    assert (len(first.train), len(first.held_out)) == (80, 10)
    assert not set(texts(first.train)) & set(texts(first.held_out))
    assert texts(first.held_out) == texts(again.held_out) != texts(other.held_out)
    assert first.notes == ["Left out 10 of the rows for repeating a held-out prompt."]


@pytest.mark.parametrize(
    ("count", "share", "held"), [(1, 0.5, 0), (2, 0.01, 1), (2, 0.99, 1), (9, 0, 0), (2500, 0.5, 1000)]
)
def test_held_out_size(tmp_path, count, share, held):
    loaded = load(write_jsonl(tmp_path / "p.jsonl", numbered(count)), held_out=share)
    assert (len(loaded.train), len(loaded.held_out)) == (count - held, held)


def test_fingerprint_follows_the_prompts_not_the_file(tmp_path):
    def fingerprint(name, rows, **settings):
        return load(write_jsonl(tmp_path / name, rows), **settings).fingerprint

    rows = numbered(4)
    assert fingerprint("a.jsonl", rows) == fingerprint("b.jsonl", [*rows, {"prompt": ""}])
    changes = [rows, rows[::-1], rows[1:], numbered(4, "q"), [row | {"gold": 1} for row in rows]]
    found = {fingerprint("a.jsonl", changed) for changed in changes} | {
        fingerprint("a.jsonl", rows, held_out=0.5)
    }
    assert len(found) == 6


@pytest.mark.parametrize(
    ("shares", "rows", "start"),
    [("2,4,4", 10, 6), ("2,4,4", 9, 5), ("2,4,4", 11, 7), ("1,1,1", 4, 3), ("0,0,1", 5, 0)],
)
def test_deepspeed_chat_boundaries(shares, rows, start):
    expected = np.random.RandomState(1234).permutation(rows)[start:]
    assert splits.deepspeed_chat_slice(shares, 2, rows, 1234).tolist() == expected.tolist()


def test_deepspeed_chat_split_is_taken_of_each_source_before_rows_are_left_out(tmp_path):
    rows = numbered(10)
    rows[0]["prompt"] = ""
    paths = [write_jsonl(tmp_path / "a.jsonl", rows), write_jsonl(tmp_path / "b.jsonl", numbered(10, "q"))]
    # Seed 0 shuffles ten rows to 2 8 4 9 1 6 | 7 3 0 5.
    assert texts(load(paths, deepspeed_chat_split="2,4,4").train) == [
        "p3",
        "p5",
        "p7",
        "q0",
        "q3",
        "q5",
        "q7",
    ]


def test_local_jsonfile(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_jsonl(tmp_path / "data/train.json", numbered(3))
    assert len(load("local/jsonfile", held_out=0.1).held_out) == 1
    (tmp_path / "data/eval.json").write_text('[{"prompt": "p1"}, {"prompt": "new"}]')
    loaded = load("local/jsonfile", held_out=0.1)
    assert (texts(loaded.train), texts(loaded.held_out)) == (["p0", "p1", "p2"], ["new"])
    assert not load("local/jsonfile", held_out=0).held_out


def test_blend(tmp_path):
    sources = [
        write_jsonl(tmp_path / "a.jsonl", numbered(3, "a")),
        {"path": write_jsonl(tmp_path / "b.jsonl", [{"task": "b"}]), "column": "task", "weight": 4},
        {"path": write_jsonl(tmp_path / "c.jsonl", numbered(10, "c")), "weight": 0.5},
    ]
    assert Counter(text[0] for text in texts(load(sources).train)) == {"a": 3, "b": 4, "c": 5}


def test_order_depends_on_seed_and_position_alone(tmp_path):
    prompts = load(write_jsonl(tmp_path / "p.jsonl", numbered(7))).train
    stream = texts(PromptOrder(prompts, 3).take(0, 21))
    passes = [stream[start : start + 7] for start in (0, 7, 14)]
    assert all(sorted(one_pass) == texts(prompts) for one_pass in passes)
    assert passes[0] != passes[1] != passes[2]
    assert texts(PromptOrder(prompts, 3).take(5, 11)) == stream[5:16]
    assert texts(PromptOrder(prompts, 4).take(0, 21)) != stream
