import json
import math
import random

import pytest

from rlhf.guards.loss_watch import LossWatch


def found(losses, grad_norms=None, watch=None):
    watch = watch or LossWatch()
    pairs = zip(losses, grad_norms or [None] * len(losses), strict=True)
    return [(f.kind, f.step) for step, pair in enumerate(pairs, 1) for f in watch.observe(step, *pair)]


@pytest.mark.parametrize("bad", [math.nan, math.inf, -math.inf])
def test_every_non_finite_loss_or_gradient_is_found(bad):
    assert found([2.0, bad, 2.0, bad]) == [("non_finite", 2), ("non_finite", 4)]
    assert found([2.0, 2.0], [1.0, bad]) == [("non_finite", 2)]


def test_none_is_not_measured():
    assert found([None, 2.0, None, None, None]) == []
    assert found([None], [math.nan]) == [("non_finite", 1)]


def test_a_sudden_zero_is_found_from_its_second_step():
    assert found([2.5, 2.4, 0.0, 0.0, 2.3, 0.0, 0.0]) == [("zero_loss", 4), ("zero_loss", 7)]


def test_zero_from_the_start_is_found():
    assert found([0.0] * 2, [0.0] * 2) == [("zero_loss", 2)]


def test_one_zero_is_only_an_empty_batch():
    assert found([2.5, 0.0, 2.4, 0.0, 2.3]) == []


def test_a_smooth_fall_to_a_rounded_zero_is_healthy():
    assert found([round(3 * 0.7**step, 4) for step in range(200)]) == []


def test_a_zero_with_gradients_still_teaches():
    assert found([0.0] * 5, [0.3, 0.2, 0.0, 0.0, 0.4]) == []


def test_non_finite_gradients_expose_a_zero_even_after_a_low_loss():
    assert ("zero_loss", 3) in found([0.001, 0.0, 0.0], [0.1, math.nan, math.nan])


def test_only_an_enormous_jump_is_a_spike():
    assert found([0.5, 0.01, 0.3, 40.0, 0.2]) == []
    assert found([5.6, 5.3, 153318.95, 5.7]) == [("loss_spike", 3)]
    assert found([4e10, 5e10, 9e10]) == []


def test_a_noisy_critic_raises_no_alarm():
    noise = random.Random(0)
    assert found([noise.gauss(0, 1.5) ** 2 for _ in range(5000)]) == []


def test_the_message_names_the_loss_a_cause_and_a_remedy():
    (finding,) = LossWatch("critic loss").observe(7, math.nan)
    assert finding.message.startswith("The critic loss is nan. Likely cause:")
    assert "fp32" in finding.message


def test_state_survives_json():
    first, second = LossWatch(), LossWatch()
    found([2.0, 2.1, math.nan, 0.0], watch=first)
    second.load_state_dict(json.loads(json.dumps(first.state_dict(), allow_nan=False)))
    assert found([0.0, 1e4], watch=second) == [("zero_loss", 1), ("loss_spike", 2)]
