import math
import random
from itertools import combinations
from statistics import fmean

import pytest

from rlhf.data.prompt import Prompt
from rlhf.judge.figures import Paired, Side, best_of, compare, expected_best, extremes
from rlhf.reports.outcome import before_and_after, gain_statement
from rlhf.rewards.total import Scores


def paired(before, after, prompts=None):
    def side(name, parts):
        total = [sum(scores) for scores in zip(*parts.values(), strict=True)]
        return Side([f"{name} {row}" for row in range(len(total))], Scores(total, {}, parts))

    count = len(next(iter(before.values())))
    asked = [Prompt(f"q{row % (prompts or count)}", [0], columns={"answer": row}) for row in range(count)]
    return Paired(asked, side("old", before), side("new", after), [False] * count)


def test_the_expected_best_is_the_mean_over_every_draw():
    chance = random.Random(0)
    for _ in range(20):
        scores = [chance.choice([0, 1, chance.gauss(0, 3)]) for _ in range(chance.randint(1, 7))]
        for k in range(1, len(scores) + 1):
            assert expected_best(scores, k) == pytest.approx(fmean(map(max, combinations(scores, k))))


def test_best_of_k_is_pass_at_k():
    # The first prompt is right once in four, and the second never.
    answers = paired({"right": [0.0] * 8}, {"right": [1.0] + [0.0] * 7}, prompts=2)
    assert best_of(answers, answers.after.scores.total, 4) == {"1": 0.125, "2": 0.25, "3": 0.375, "4": 0.5}


def test_a_reward_of_0_or_1_reads_as_a_percentage_with_an_interval_that_has_a_width():
    report = compare(paired({"right": [0.0] * 100}, {"right": [1.0] * 63 + [0.0] * 37})) | {"kl": 1.0}
    assert before_and_after(report).rows[0] == ["Reward: right", "0% (0% to 4%)", "63% (53% to 72%)"]
    assert gain_statement(report).startswith("The reward 'right' went from 0% to 63%.")


def test_each_part_is_in_its_own_units_and_one_that_never_applied_is_a_dash():
    before = {"right": [0.0, 1.0, 0.0, 0.0], "length": [2.0, 4.0, 2.0, 4.0]}
    answers = paired(before, {"right": [1.0] * 4, "length": [5.0, 9.0, 1.0, 5.0]})
    for side in answers.sides:
        side.scores.sources["other"] = [math.nan] * 4
    report = compare(answers) | {"kl": 1.0}
    assert (report["reference"]["rewards"]["right"], report["actor"]["rewards"]["length"]) == (0.25, 5)
    assert "right from 25% to 100%, length from 3.000 to 5.000, other from – to –" in gain_statement(report)
    ranked = {rank: (each["after"], each["columns"]) for rank, each in extremes(answers).items()}
    assert (ranked["best"], ranked["worst"]) == (("new 1", {"answer": 1}), ("new 2", {"answer": 2}))
