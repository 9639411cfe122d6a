import math
from dataclasses import replace

import pytest

import rlhf
from rlhf.core.errors import RewardError
from tests.helpers import configure, rows
from tests.rewards.helpers import batch_of, reward_of

PROMPTS, ANSWERS, TOKENS = batch_of(["1", "2", "3", "4", "5", "six", "7", "8"])
BATCH = [replace(prompt, messages=prompt.conversation()) for prompt in PROMPTS], ANSWERS, TOKENS


def of_texts(completions):
    return [int(answer) for answer in completions]


def of_messages(completions):
    return [int(answer[0]["content"]) for answer in completions]


def of_one(solution_str):
    return int(solution_str)


async def of_one_later(solution_str):
    return int(solution_str)


def of_many(solution_strs):
    return [int(answer) for answer in solution_strs]


FUNCTIONS = [of_texts, of_messages, of_one, of_one_later, of_many]


@pytest.mark.parametrize("function", FUNCTIONS)
def test_the_error_shows_the_prompt_and_the_answer(function):
    shown = r"(?s)ValueError.*Prompt: 'Question 1'\n  Answer: 'six'\n.*reward\.on_error: skip"
    with pytest.raises(RewardError, match=shown) as failure:
        reward_of({"function": function}).score(*BATCH)
    assert isinstance(failure.value.__cause__, ValueError)


@pytest.mark.parametrize("concurrency", [None, 3])
@pytest.mark.parametrize("function", FUNCTIONS)
def test_a_skipped_answer_gets_no_part_of_the_sum(function, concurrency):
    parts, notes = [{"function": function}, {"function": lambda completions: [10] * len(completions)}], []
    reward = reward_of({"sum": parts, "on_error": "skip", "concurrency": concurrency}, note=notes.append)
    for _ in range(2):
        scores = reward.score(*BATCH)
        assert scores.total == pytest.approx([11, 12, 13, 14, 15, math.nan, 17, 18], nan_ok=True)
        assert scores.parts["skipped_answers"] == [1]
    assert sum("ValueError" in note and "'six'" in note for note in notes) == 1


def test_no_answer_is_blamed_for_what_only_the_search_caused():
    def by_group(completions):
        assert len(completions) == 8
        return [int(answer) for answer in completions]

    with pytest.raises(RewardError, match=r"ValueError.*did not fail in this way on any one answer"):
        reward_of({"function": by_group}).score(*BATCH)


def test_an_error_that_does_not_recur_costs_no_answer_and_splits_no_group():
    sizes = []

    def flaky(completions):
        sizes.append(len(completions))
        return [1 / (len(sizes) > 1)] * len(completions)

    scores = reward_of({"function": flaky, "on_error": "skip"}).score(*batch_of("abcdefghijkl"))
    assert (scores.total, scores.parts["transient_errors"], sizes) == ([1] * 12, [1], [12, 4, 8])


def test_many_skips_end_the_run_and_a_few_never_do():
    reward = reward_of({"function": of_one, "on_error": "skip"})
    for _ in range(40):
        reward.score(*BATCH)
    with pytest.raises(RewardError, match=r"(?s)of the last 128 answers.*'bad'.*max_skipped_share"):
        for _ in range(3):
            reward.score(*batch_of(["bad"] * 8))


def test_a_run_that_died_on_an_answer_resumes_past_it(world, tmp_path):
    doomed = []

    def picky(completions, trainer_state):
        if trainer_state.global_step == 1 and not doomed:
            doomed.append(max(completions, key=len))
        if set(doomed) & set(completions):
            raise KeyError("odd")
        return [len(answer) for answer in completions]

    def train(*overrides, **options):
        config = configure(
            world, tmp_path, "algorithm=grpo", "group.size=4", "train.batch_size=8", *overrides
        )
        reward = config.reward.model_copy(update={"model": None, "function": picky})
        return rlhf.train(config.model_copy(update={"reward": reward}), **options)

    with pytest.raises(RewardError, match="Step 1 is saved") as failure:
        train()
    assert repr(doomed[0]) in str(failure.value)
    assert train("reward.on_error=skip", resume=True).steps == 3
    assert [row.get("reward/skipped_answers") for row in rows(tmp_path)] == [None, 1, 0]
    (event,) = [event for event in rows(tmp_path, "events") if event["action"] == "skip"]
    assert (event["kind"], event["step"]) == ("reward_error", 2)
