import asyncio
import random
import signal
import threading
import time

import numpy as np
import pytest

from rlhf.core.errors import RewardError
from tests.rewards.helpers import batch_of, reward_of
from tests.rewards.servers import reply, serving

BATCH = batch_of(["a", "bb", "ccc", "dddd"], ground_truth="a")


def test_by_default_functions_stay_in_the_main_thread_while_services_are_asked():
    together = threading.Barrier(3, timeout=20)

    def alarmed(completions):
        signal.signal(signal.SIGALRM, signal.signal(signal.SIGALRM, signal.SIG_IGN))
        together.wait()
        return [1] * 4

    async def in_main(solution_str):
        return threading.current_thread() is threading.main_thread()

    with serving("/", lambda handler: (together.wait(), reply({"rewards": [2] * 4})(handler))) as server:
        parts = [{"function": alarmed}, {"function": in_main}, {"url": server.url}, {"url": server.url}]
        assert reward_of({"sum": parts}).score(*BATCH).total == [6] * 4


def test_parts_run_at_the_same_time_but_for_one_that_opts_out():
    together, met = threading.Barrier(2, timeout=20), asyncio.Barrier(2)

    def plain(completions):
        return [together.wait()] * 4

    async def awaited(completions):
        return [await asyncio.wait_for(met.wait(), 20)] * 4

    def in_main(solution_str):
        return threading.current_thread() is threading.main_thread()

    parts = [{"function": function} for function in (plain, plain, awaited, awaited)]
    reward = reward_of({"sum": [*parts, {"function": in_main, "concurrency": 1}], "concurrency": 4})
    assert reward.score(*BATCH).total == [3] * 4


@pytest.mark.parametrize("kind", ["plain", "async"])
def test_functions_of_one_answer_run_up_to_the_setting(kind):
    running, most, together = set(), [], threading.Barrier(2, timeout=20)

    def plain(solution_str):
        running.add(solution_str)
        together.wait()
        time.sleep(0.02)
        most.append(len(running))
        running.remove(solution_str)
        return len(solution_str)

    async def awaited(solution_str):
        return await asyncio.to_thread(plain, solution_str)

    reward = reward_of({"function": plain if kind == "plain" else awaited, "concurrency": 2})
    assert reward.score(*BATCH).total == [1, 2, 3, 4]
    assert max(most) == 2


@pytest.mark.parametrize("draw", [random.random, np.random.rand])
def test_random_numbers_are_those_of_a_run_without_threads(draw):
    def noisy(solution_str):
        time.sleep(0.02 / len(solution_str))
        return draw()

    notes = []
    threaded = reward_of({"function": noisy, "concurrency": 4}, note=notes.append)
    for step in (1, 2):
        expected = reward_of({"function": noisy}, step).score(*BATCH).total
        threaded.seed(step)
        assert threaded.score(*BATCH).total == expected
    assert len(notes) == 1 and "random" in notes[0]


def test_a_modules_semaphore_serves_later_runs_also_after_one_that_failed():
    one_at_a_time = asyncio.Semaphore(1)

    async def limited(solution_str):
        async with one_at_a_time:
            await asyncio.sleep(100 if solution_str == "hang" else 0.001)
            return 1 / len(solution_str)

    def run(*answers, **settings):
        return reward_of({"function": limited, "time_limit": 20} | settings).score(*batch_of(answers)).total

    assert run("a", "bb") == run("a", "bb") == [1, 0.5]
    with pytest.raises(RewardError, match="ZeroDivisionError"):
        run("", "hang")
    with pytest.raises(RewardError, match="time_limit"):
        run("hang", "a", time_limit=0.1)
    assert run("a", "bb", concurrency=2) == [1, 0.5]


def test_a_function_that_hangs_in_a_thread_is_given_up_on():
    released = threading.Event()
    reward = reward_of(
        {"function": lambda solution_str: released.wait(20), "concurrency": 2, "time_limit": 0.1}
    )
    with pytest.raises(RewardError, match="time_limit"):
        reward.score(*BATCH)
    released.set()
