import asyncio
import functools
import json
import math
import sys

import numpy as np
import pytest
import torch

from rlhf.config.reward import RewardSource
from rlhf.core.errors import InputError, RewardError
from rlhf.data.prompt import Prompt
from rlhf.rewards.function import FunctionReward

PROMPTS = [
    Prompt("2+2?", [5], columns={"truth": "4", "topic": "sums"}),
    Prompt("Hi", [6], columns={"truth": "x"}),
]
BATCH = (PROMPTS, ["4", "hello"], [[7], [8, 9]])
LENGTH = "def reward(completions):\n    return [len(c) for c in completions]\n"


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))
    monkeypatch.chdir(tmp_path)


def load(function):
    return FunctionReward(RewardSource(function=function))


def score(function):
    return load(function).score(*BATCH)


def test_a_file_with_siblings_dataclasses_and_an_awkward_path(tmp_path):
    folder = tmp_path / "my rewards: v2"
    folder.mkdir()
    (folder / "early_sibling.py").write_text("SCALE = 2")
    (folder / "late_sibling.py").write_text("OFFSET = 1")
    (folder / "json.py").write_text(
        "from __future__ import annotations\n"
        "from dataclasses import dataclass\n"
        "from early_sibling import SCALE\n"
        "@dataclass\n"
        "class Rule:\n"
        "    scale: int = SCALE\n"
        "def reward(completions):\n"
        "    from late_sibling import OFFSET\n"
        "    return [Rule().scale * len(c) + OFFSET for c in completions]\n"
    )
    assert score(f"{folder}/json.py:reward") == [3.0, 11.0]
    assert sys.modules["json"] is json
    assert sys.path[-1] == str(folder)


def test_a_module_under_the_working_directory(tmp_path):
    (tmp_path / "own_package").mkdir()
    (tmp_path / "own_package/rules.py").write_text(LENGTH)
    assert score("own_package.rules:reward") == [1.0, 5.0]


def test_a_file_runs_once_until_it_is_edited(tmp_path, capsys):
    (tmp_path / "r.py").write_text("print('loaded')\n" + LENGTH)
    assert score("r.py:reward") == score("r.py:reward") == [1.0, 5.0]
    assert capsys.readouterr().out == "loaded\n"
    (tmp_path / "r.py").write_text(LENGTH.replace("len(c)", "-len(c)"))
    assert score("r.py:reward") == [-1.0, -5.0]


@pytest.mark.parametrize(
    ("code", "location", "message"),
    [
        (LENGTH, "r.py", "file.py:name"),
        (LENGTH, "gone.py:reward", "gone.py does not exist"),
        (LENGTH, "r.py:rewrad", "has no 'rewrad'. Its functions: reward"),
        (LENGTH, "no_such_package.rules:reward", "No module named 'no_such_package'$"),
        ("reward = 3", "r.py:reward", "is of type int"),
        ("\nimport no_such_package", "r.py:reward", r"No module named 'no_such_package' \(.*r.py, line 2\)"),
        ("\n\ndef reward(:", "r.py:reward", r"SyntaxError: .*r.py, line 3"),
        ("raise SystemExit(1)", "r.py:reward", r"SystemExit: 1 \(.*r.py, line 1"),
    ],
)
def test_what_cannot_be_loaded_is_named(tmp_path, code, location, message):
    (tmp_path / "r.py").write_text(code)
    for _ in range(2):  # a failed import must not be remembered as a good one
        with pytest.raises(InputError, match=message):
            load(location)


def test_keywords_get_everything_and_a_column_cannot_replace_the_answers():
    calls = []
    reward = load(lambda **given: calls.append(given) or [0] * len(given["prompts"]))
    reward.score(*BATCH)
    reward.score([Prompt("Bare", [1], columns={"completions": "theirs"})], ["ours"], [[2]])
    assert calls[0] == {
        "prompts": ["2+2?", "Hi"],
        "completions": ["4", "hello"],
        "completion_ids": [[7], [8, 9]],
        "truth": ["4", "x"],
        "topic": ["sums", None],
    }
    assert (calls[1]["completions"], calls[1]["truth"]) == (["ours"], [None])


class Counter(torch.nn.Module):
    def forward(self, completion_ids):
        return torch.tensor([len(ids) for ids in completion_ids])


@pytest.mark.parametrize(
    ("function", "expected"),
    [
        (lambda completions, truth: [c == t for c, t in zip(completions, truth, strict=True)], [1.0, 0.0]),
        (lambda prompts, /, *, scale=3: [scale * len(p) for p in prompts], [12.0, 6.0]),
        (functools.partial(lambda completions, bonus: [bonus] * len(completions), bonus=2), [2.0, 2.0]),
        (Counter(), [1.0, 2.0]),
    ],
)
def test_only_what_the_signature_accepts_is_passed(function, expected):
    assert score(function) == expected


def test_a_function_cannot_change_the_rollout():
    score(lambda completion_ids: [ids.pop() for ids in completion_ids])
    assert BATCH[2] == [[7], [8, 9]]


def test_a_missing_column_lists_the_ones_found():
    with pytest.raises(RewardError, match=r"needs 'solution'.*columns: truth, topic\."):
        score(lambda completions, solution, **others: [])


def test_async_functions_keep_one_loop_also_inside_a_notebook():
    loops = set()

    async def length(completions):
        loops.add(asyncio.get_running_loop())
        await asyncio.sleep(0)
        return [len(c) for c in completions]

    async def notebook_cell():
        return reward.score(*BATCH)

    reward = load(length)
    assert reward.score(*BATCH) == asyncio.run(notebook_cell()) == [1.0, 5.0]
    assert len(loops) == 1


@pytest.mark.parametrize(
    "reply",
    [
        (1, 0),
        [True, np.False_],
        np.array([1, 0], dtype=np.float16),
        torch.tensor([[1.0], [0.0]], dtype=torch.bfloat16, requires_grad=True),
        [torch.tensor(1.0), torch.tensor([0])],
    ],
)
def test_any_sequence_of_numbers_becomes_floats(reply):
    assert repr(score(lambda: reply)) == "[1.0, 0.0]"


def test_none_and_non_finite_scores_pass_through():
    assert score(lambda: [None, -math.inf]) == [None, -math.inf]
    assert repr(score(lambda: [math.nan, 1])) == "[nan, 1.0]"


@pytest.mark.parametrize(
    ("reply", "message"),
    [
        ([1.0], r"1 score\(s\) for 2 answer"),
        (None, "None, not a list"),
        (0.5, "0.5, not a list"),
        ("12", "'12', not a list"),
        ({0: 1, 1: 1}, "not a list"),
        ([1, "0.5"], "'0.5' for answer 2"),
        (np.ones((2, 2)), r"\[1.0, 1.0\] for answer 1"),
        ([{"score": 1}, 2], "for answer 1"),
    ],
)
def test_a_bad_reply_is_refused(reply, message):
    with pytest.raises(RewardError, match=f"<lambda> returned .*{message}"):
        score(lambda: reply)


@pytest.mark.parametrize("keyword", ["def", "async def"])
@pytest.mark.parametrize(
    ("statement", "message"),
    [
        ("1 / 0", r"ZeroDivisionError: division by zero \(.*r.py, line 3\)"),
        ("sys.exit(0)", r"SystemExit: 0 \(.*r.py, line 3\)"),
        ("json.loads('x')", r"JSONDecodeError: .*decoder.py, line \d+, called from .*r.py, line 3\)"),
    ],
)
def test_an_exception_names_its_line(tmp_path, keyword, statement, message):
    (tmp_path / "r.py").write_text(f"import json, sys\n{keyword} reward():\n    {statement}\n")
    with pytest.raises(RewardError, match=f"r.py:reward raised {message}"):
        score("r.py:reward")
