"""What the monitor makes of the training steps alone."""

import json

import pytest

from rlhf.config import with_overrides
from rlhf.guards.history import StepNumbers
from rlhf.guards.monitor import Monitor
from tests.guards.answers import survey

REFERENCE = survey(0).sampled


def monitor_for(*overrides):
    return Monitor(
        with_overrides({"actor": {"model": "a"}, "reward": {"model": "r"}, "data": {"path": "d"}}, overrides)
    )


def batch(seed, count=8, **changes):
    return survey(seed, count=count, **changes).sampled


def watch(monitor, steps, first=1):
    """`steps` holds the keyword arguments of each step's numbers. Every probe finds the actor sound."""
    events, probes = [], []
    for step, given in enumerate(steps, first):
        usual = {"row": {}, "answers": batch(step), "signals": list(range(8)), "reference": REFERENCE}
        seen = monitor.observe(step, StepNumbers(**usual | given))
        events += [found.decided("stop") for found in seen.found["stop"]]
        events += monitor.warn(seen.found["probe"] + seen.found["warn"])
        if seen.wants_probe:
            probes.append(step)
            monitor.probed(step, is_broken=False)
    return events, probes


def test_sound_training_answers_call_for_no_probe():
    assert watch(monitor_for(), [{}] * 100) == ([], [])


def test_broken_training_answers_call_for_a_probe_and_less_often_once_it_finds_nothing():
    looping = [{"answers": batch(step, text=lambda text, chance: text * 3)} for step in range(100)]
    assert watch(monitor_for(), looping)[1] == [4, 12, 24, 44, 84]


def test_a_rise_in_kl_calls_for_a_probe_before_it_is_due():
    _, probes = watch(monitor_for(), [{}] + [{"answers": batch(step, kl=9.0)} for step in range(9)])
    assert len(probes) == 1 and probes[0] <= 4


def test_the_floor_does_not_blind_the_detector_at_one_answer_a_step():
    steps = [{"answers": batch(step, 1, early_end=0.9), "signals": [float(step)]} for step in range(6)]
    events, probes = watch(monitor_for(), steps)
    assert [(event.kind, event.action) for event in events] == [("eos_collapse", "warn")]
    assert len(probes) == 1


@pytest.mark.parametrize(
    ("scores", "words"),
    [([0.0] * 64, "too sparse"), ([0.0] * 40 + [1.0] + [0.0] * 23, "too sparse"), ([1.0] * 64, "solved")],
)
def test_a_reward_that_is_nearly_always_zero_is_sparse_and_not_solved(scores, words):
    batches = [scores[start : start + 8] for start in range(0, 64, 8)]
    (event,), _ = watch(monitor_for(), [{"signals": b, "ranked": [(s, "") for s in b]} for b in batches])
    assert event.kind == "reward_saturation" and words in event.message
    assert ("solved" in event.message) != ("sparse" in event.message)


def test_a_task_that_is_solved_at_a_stroke_is_not_called_too_sparse():
    batches = [[1.0] + [0.0] * 15] * 6 + [[1.0] * 16] * 4
    (event,), _ = watch(monitor_for(), [{"signals": b, "ranked": [(s, "") for s in b]} for b in batches])
    assert "solved" in event.message


@pytest.mark.parametrize("successes", [(0, 0, 3, 5), (1, 0, 4, 7), (1, 0, 1, 0)])
def test_a_slow_start_is_not_called_too_sparse(successes):
    batches = [[1.0] * count + [0.0] * (16 - count) for count in successes]
    events, _ = watch(monitor_for(), [{"signals": b, "ranked": [(s, "") for s in b]} for b in batches])
    assert not events


@pytest.mark.parametrize(
    ("held", "fault", "setting"),
    [
        (7, "eos_collapse", "goal.answer_words"),
        (7, "repetition", "guards.warn_only"),
        (2, "eos_collapse", None),
    ],
)
def test_holding_back_the_rewards_favourites_is_named_with_the_way_out(held, fault, setting):
    ranked = [(float(score), fault * (score == held)) for score in range(8)]
    events, _ = watch(monitor_for(), [{"ranked": ranked}] * 25)
    expected = [("guards_oppose_reward", True)] if setting else []
    assert [(event.kind, setting in event.message) for event in events] == expected


def test_only_a_lasting_gap_between_sampling_and_training_stops_a_run():
    def actions(gaps, *overrides):
        steps = [{"mismatch": bool(gap), "row": {"logprob_mismatch": gap}} for gap in gaps]
        return [(event.kind, event.action) for event in watch(monitor_for(*overrides), steps)[0]]

    assert actions([5, 0, 0, 5, 5, 0]) == []
    assert actions([5, 5, 5]) == actions([5, 0] * 5) == [("sampler_mismatch", "stop")]
    assert actions([5, 5, 5], "guards.warn_only=sampler_mismatch") == [("sampler_mismatch", "warn")]


def test_a_monitor_that_was_stored_goes_on_as_one_that_was_not():
    steps = [{"answers": batch(step, text=lambda text, chance: text * 3, kl=step / 2)} for step in range(60)]
    straight, resumed = monitor_for(), monitor_for()
    watch(straight, steps[:14])
    resumed.load_state_dict(json.loads(json.dumps(straight.state_dict())))
    assert watch(resumed, steps[14:], 15) == watch(straight, steps[14:], 15) != ([], [])
