"""Functions written for TRL or verl run unchanged, and those written for text still get text."""

import asyncio
import json

import pytest

import rlhf
from rlhf.config.reward import RewardSource
from rlhf.core.errors import RewardError
from rlhf.data.prompt import Prompt
from rlhf.loop.observer import Observer
from rlhf.rewards.function import FunctionReward
from rlhf.rewards.source import Context
from rlhf.tasks.check import check
from tests.data.helpers import write_jsonl
from tests.helpers import configure, rows

TURNS = [{"role": "system", "content": "Count"}, {"role": "user", "content": "Legs of a cat?"}]
COLUMNS = {"data_source": "legs", "reward_model": {"ground_truth": "4"}, "extra_info": {"index": 7}}
ASKED = Prompt("Legs of a cat?", [5], TURNS, COLUMNS)


def score(function, prompt=ASKED, context=None, **settings):
    reward = FunctionReward(RewardSource(function=function, **settings), context)
    first, second = (reward.score([prompt] * 2, ["4", "four"], [[1], [2]]) for _ in range(2))
    assert first == second
    return first


def fails_on_text(prompts, completions, **_):
    return [len(p) * len(c[-1]["content"]) for p, c in zip(prompts, completions, strict=True)]


def hides_its_failure(completions, **_):
    try:
        return [2 * len(completion[0]["content"]) for completion in completions]
    except Exception:
        return [0] * len(completions)


@pytest.mark.parametrize("function", [fails_on_text, hides_its_failure])
def test_a_function_of_messages_gets_messages(function):
    notes = []
    assert score(function, context=Context(notes.append)) == [2, 8]
    assert len(notes) == 1 and "gets lists of messages" in notes[0]


def test_a_function_of_text_gets_text_and_nothing_new():
    calls = []
    score(lambda **given: calls.append(given) or [0, 0])
    assert len(calls) == 2 and calls[0].keys() == {"prompts", "completions", "completion_ids", *COLUMNS}
    assert (calls[0]["prompts"], calls[0]["completions"]) == ([ASKED.text] * 2, ["4", "four"])


def mentions_messages(completions):
    try:  # TRL would give completion[0]["content"]
        return [len(completion) for completion in completions]
    except TypeError:
        return [0, 0]


def makes_its_own_messages(completions):
    completions = [[{"content": text}] for text in completions]
    return [len(completion[0]["content"]) for completion in completions]


@pytest.mark.parametrize("function", [mentions_messages, makes_its_own_messages])
def test_a_function_of_text_that_speaks_of_messages_still_gets_text(function):
    assert score(function) == [1, 4]


def test_an_empty_answer_in_the_first_batch_does_not_change_the_convention():
    reward = FunctionReward(RewardSource(function=lambda completions: [c[-1] == "." for c in completions]))
    with pytest.raises(RewardError, match="IndexError"):
        reward.score([ASKED] * 2, ["a.", ""], [[1], []])


def test_a_later_failure_never_changes_the_convention():
    reward = FunctionReward(RewardSource(function=lambda completions: [len(c[0]) for c in completions]))
    assert reward.score([ASKED], ["4"], [[1]]) == [1]
    with pytest.raises(RewardError, match="IndexError"):
        reward.score([ASKED], [""], [[]])


def test_where_the_convention_cannot_be_told_the_error_names_the_setting():
    plain = Prompt("Legs?", [5])
    with pytest.raises(RewardError, match=r"TypeError.*set reward\.convention to messages"):
        score(fails_on_text, plain)
    assert score(fails_on_text, plain, convention="messages") == [1, 4]
    with pytest.raises(ValueError, match="does not fit a function"):
        RewardSource(function=fails_on_text, convention="openrlhf")


def whole(data_source, solution_str, ground_truth, extra_info=None):
    assert (data_source, extra_info["index"]) == ("legs", 7)
    return {"score": solution_str == ground_truth, "length": len(solution_str), "guess": solution_str}


async def waiting(solution_str, ground_truth, **_):
    await asyncio.sleep(0)
    return solution_str == ground_truth


def batched(data_sources, solution_strs, ground_truths, extra_infos):
    return list(map(whole, data_sources, solution_strs, ground_truths, extra_infos))


@pytest.mark.parametrize("pack", [lambda cell: cell, str])
@pytest.mark.parametrize(
    "function",
    [whole, waiting, batched, lambda model_output, ground_truth: (model_output == ground_truth, "")],
)
def test_a_function_of_verls_gets_its_rows(function, pack):
    columns = {name: pack(cell) for name, cell in COLUMNS.items()}
    assert score(function, Prompt("Legs?", [5], columns=columns)) == [1, 0]


def test_rows_with_no_truth_say_where_verl_keeps_it():
    with pytest.raises(RewardError, match=r"needs 'ground_truth'.*reward_model\.ground_truth"):
        score(whole, Prompt("Legs?", [5]))


class Notes(Observer):
    def __init__(self):
        self.lines = []

    def note(self, text):
        self.lines.append(text)


def watchful(completions, trainer_state, log_metric, **columns):
    log_metric("progress", trainer_state.global_step / trainer_state.max_steps)
    return [len(c[0]["content"]) + bonus for c, bonus in zip(completions, columns["bonus"], strict=True)]


@pytest.fixture
def data(tmp_path):
    more = {**COLUMNS, "bonus": 1, "author": "Kim", "system": "Be kind"}
    asked = ([{"role": "user", "content": f"Fix my bike {number}"}] for number in range(4))
    path = write_jsonl(tmp_path / "p.jsonl", [{"prompt": turns, **more} for turns in asked])
    return [f"data.path={path}", "generation.max_answer_tokens=8", "guards.probe_answers=4"]


def test_a_run_logs_what_its_functions_report(world, tmp_path, data):
    parts = json.dumps([{"function": f"{__name__}:{name}"} for name in ("whole", "watchful")])
    rlhf.train(configure(world, tmp_path / "run", *data, f"reward.sum={parts}", "train.steps=2"))
    logged = rows(tmp_path / "run")
    assert [row["reward/watchful/progress"] for row in logged] == [0, 0.5]
    assert logged[0]["reward/whole/length"] == pytest.approx(logged[0]["reward/watchful"] - 1)


def test_check_shows_what_is_read_and_names_what_is_not(world, tmp_path, data):
    parts = json.dumps([{"model": str(world / "reward")}, {"function": f"{__name__}:watchful"}])
    checked = check(configure(world, tmp_path / "run", *data, f"reward.sum={parts}"), notes := Notes())
    asked = "</s>\n\nSystem: Be kind\n\nHuman: Fix my bike"
    assert [text[: len(asked)] for text in checked["prompt_examples"]] == [asked] * 3
    assert checked["reward_examples"]["reward"][0].startswith(f"{checked['prompt_examples'][0]} (the answer)")
    (named,) = (line for line in notes.lines if "no reward asks for" in line)
    assert named.endswith("'data_source', 'reward_model', 'extra_info', 'author'.")
