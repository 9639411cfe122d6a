import json
import math
import random
from statistics import fmean, pstdev

import pytest

from rlhf.guards.series import CoarseSeries, Series
from rlhf.guards.trends import ANSWER_COLLAPSE, COLLAPSE, FIXED_LIMITS, NO_SIGNAL, Settings, Trends

EVERYTHING = COLLAPSE + ANSWER_COLLAPSE + FIXED_LIMITS + NO_SIGNAL


def findings(rows, detectors=EVERYTHING, series=Series):
    trends = Trends(detectors, series=series)
    return [found for step, row in enumerate(rows, 1) for found in trends.observe(step, row)]


def kinds(rows, detectors=EVERYTHING):
    return {found.kind for found in findings(rows, detectors)}


def ramp(start, end, at=40, over=5, steps=80):
    return [start + (end - start) * min(1, max(0, (step - at) / over)) for step in range(steps)]


def column(name, values, scatter=0.1):
    rng = random.Random(0)
    return [{name: value * rng.uniform(1 - scatter, 1 + scatter)} for value in values]


def scored(chances, batch, seed=0, binary=True, offset=0.0, scale=1.0):
    """A batch is one group."""
    rng = random.Random(seed)
    for chance in chances:
        draws = [rng.random() < chance if binary else rng.gauss(4 * chance, 1) for _ in range(batch)]
        rewards = [offset + scale * draw for draw in draws]
        row = {"reward": fmean(rewards), "reward_std": pstdev(rewards)}
        yield row | ({"flat_group_share": float(len(set(draws)) == 1)} if batch > 1 else {})


@pytest.mark.parametrize("batch", [1, 2, 8])
@pytest.mark.parametrize("binary", [True, False])
@pytest.mark.parametrize(("start", "end"), [(0.5, 0.5), (0.2, 0.8)])
def test_a_sound_run_raises_nothing_however_noisy(batch, binary, start, end):
    for seed in range(2):
        rng = random.Random(seed)
        rows = [
            row | {"entropy": fmean(rng.lognormvariate(0, 0.7) for _ in range(batch))}
            for row in scored(ramp(start, end, 0, 200, 400), batch, seed, binary)
        ]
        assert not findings(rows) and not findings(rows, series=CoarseSeries)


def test_rare_successes_are_no_level_to_fall_from():
    assert not findings(scored([0.01] * 600, batch=1), COLLAPSE)


@pytest.mark.parametrize(("batch", "within"), [(1, 25), (8, 12), (256, 9)])
def test_a_collapse_is_found_soon_and_for_as_long_as_it_lasts(batch, within):
    found = findings(scored(ramp(0.9, 0.0), batch), COLLAPSE)
    assert {finding.kind for finding in found} == {"reward_collapse"}
    assert 40 < found[0].step <= 40 + within
    assert found[-1].step == 80


@pytest.mark.parametrize(("offset", "scale"), [(-11.5, 1), (1000, 50), (0, 1e-4)])
def test_the_rewards_offset_and_scale_change_nothing(offset, scale):
    def seen(**units):
        return [(f.kind, f.step) for f in findings(scored(ramp(0.8, 0.0, steps=100), 8, **units))]

    assert seen(offset=offset, scale=scale) == seen() != []


def test_a_slow_fall_and_a_fall_from_a_low_level_are_collapses():
    assert kinds(scored(ramp(0.9, 0.1, 0, 500, 500), 64), COLLAPSE) == {"reward_collapse"}
    assert kinds(scored(ramp(0.25, 0.0), 64), COLLAPSE) == {"reward_collapse"}


def test_a_sag_is_no_collapse_however_well_it_is_measured():
    assert not findings(scored(ramp(0.7, 0.6), 1024))
    assert not findings(column("reward", ramp(0, 10, 0, 30, 40) + ramp(10, 8), scatter=0.001))


def test_entropy_may_fall_or_drift_but_not_explode():
    assert not findings(column("entropy", ramp(0.14, 0.01)))
    assert not findings(column("entropy", ramp(0.2, 0.9)))
    assert not findings(column("entropy", ramp(2.5, 3.8)))
    assert kinds(column("entropy", ramp(0.2, 4.0))) == {"entropy_explosion"}


@pytest.mark.parametrize(
    ("chances", "said"),
    [
        (ramp(0.5, 1.0, 10), "the task is solved"),
        ([1.0] * 30, "the task is solved"),
        ([0.0] * 30, "the task is too hard"),
        ([0.1] * 10 + [0.0] * 50, "the task is too hard"),
        ([0.0, 1.0] * 20, "either solved or too hard"),
    ],
)
def test_no_signal_says_why(chances, said):
    last = findings(scored(chances, 8), NO_SIGNAL)[-1]
    assert (last.kind, last.step) == ("no_signal", len(chances))
    assert said in last.message


@pytest.mark.parametrize("rewards", [ramp(0.05, 0.3, 0, 10), [0.09] + [0.1] * 40, [1.0125] + [1.0] * 40])
def test_no_signal_takes_no_side_where_range_and_custom_disagree(rewards):
    rows = [{"reward": reward, "flat_group_share": 1.0} for reward in rewards]
    assert "either solved or too hard" in findings(rows, NO_SIGNAL)[-1].message


@pytest.mark.parametrize(
    ("name", "values", "expected"),
    [
        ("answer_tokens", ramp(200, 3), {"eos_collapse"}),
        ("answer_tokens", [1] * 10, {"eos_collapse"}),
        ("answer_tokens", ramp(200, 40), set()),
        ("answer_tokens", [2] * 40, set()),
        ("answer_tokens", ramp(200, 900), set()),
        ("cutoff_share", ramp(0.05, 0.85), {"no_stop"}),
        ("cutoff_share", [0.97] * 10, {"no_stop"}),
        ("cutoff_share", ramp(0.3, 0.6), set()),
        ("kl", ramp(5, 400), {"kl_blowup"}),
        ("kl", ramp(0, -30), {"kl_blowup"}),
        ("kl", [5] * 20 + [1e9] + [5] * 20, set()),
    ],
)
def test_answers_and_kl_are_judged_only_on_request(name, values, expected):
    rows = column(name, values, scatter=0.03)
    assert kinds(rows) == expected
    ours = Trends()
    assert not any(ours.observe(step, row) for step, row in enumerate(rows))


def test_a_length_that_stays_at_its_highest_is_the_limit():
    rows = column("answer_tokens", [120] * 20) + [{"answer_tokens": 256}] * 20
    assert kinds(rows, ANSWER_COLLAPSE) == {"no_stop"}
    assert not findings([row | {"cutoff_share": 0.0} for row in rows])


def test_figures_that_are_missing_or_wild_do_no_harm():
    rows = [{}, {"reward": None}, {"reward": math.nan}, {"entropy": math.inf}, {"reward": 1e308}] * 10
    assert not findings(rows)


def test_advice_names_the_trainers_own_settings():
    trends = Trends(settings=Settings(kl="beta"))
    found = [f for step, row in enumerate(scored(ramp(0.9, 0.0), 64)) for f in trends.observe(step, row)]
    assert "raise beta" in found[0].message


def test_the_state_is_bounded_and_resumes_to_the_same_findings():
    rows = list(scored(ramp(0.9, 0.0, at=300, steps=360), 8))
    trends, found, sizes = Trends(EVERYTHING), [], []
    for step, row in enumerate(rows, 1):
        found += trends.observe(step, row)
        state = json.dumps(trends.state_dict(), allow_nan=False)
        sizes.append(state.count(","))
        trends = Trends(EVERYTHING)
        trends.load_state_dict(json.loads(state))
    assert found == findings(rows) != []
    assert sizes[-1] == sizes[50]
