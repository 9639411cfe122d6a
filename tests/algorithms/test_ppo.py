import math

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from rlhf.algorithms import losses
from rlhf.algorithms.advantages import Whitener, gae, length_mask, token_rewards
from rlhf.algorithms.kl import KLController, approximate_kl
from rlhf.loop.schedule import learning_rate_factor
from rlhf.rewards.shaping import Calibration, demote, limit

seeded = settings(max_examples=40, derandomize=True, deadline=None, database=None)
lengths = st.lists(st.integers(1, 9), min_size=1, max_size=4)
scores = st.lists(st.integers(-50, 50).map(float), min_size=2, max_size=8)
T = torch.tensor


@seeded
@given(lengths, st.floats(0, 1), st.floats(0, 1))
def test_gae_is_the_textbook_recursion_whatever_the_padding_holds(sizes, gamma, lam):
    torch.manual_seed(0)
    rewards, values = torch.randn(2, len(sizes), 9)
    mask = length_mask(T(sizes), 9)
    advantages, returns = gae(
        rewards.masked_fill(~mask, math.nan), values.masked_fill(~mask, math.nan), mask, gamma, lam
    )
    for row, size in enumerate(sizes):
        advantage = next_value = 0.0
        for t in reversed(range(size)):
            advantage = rewards[row, t] + gamma * next_value - values[row, t] + gamma * lam * advantage
            next_value = values[row, t]
            assert advantages[row, t] == pytest.approx(float(advantage), abs=1e-4)
            assert returns[row, t] == pytest.approx(float(advantage + next_value), abs=1e-4)


@seeded
@given(lengths)
def test_with_no_kl_and_no_values_every_token_returns_the_score(sizes):
    zeros, score, mask = (
        torch.zeros(len(sizes), 9),
        torch.arange(1.0, len(sizes) + 1),
        length_mask(T(sizes), 9),
    )
    _, returns = gae(token_rewards(score, zeros, T(sizes), 0.1), zeros, mask, 1.0, 1.0)
    assert torch.equal(returns, score[:, None] * mask)


def test_each_token_pays_for_its_own_kl():
    rewards = token_rewards(T([2.0]), T([[1.0, -3.0, 9.0]]), T([2]), 0.5)
    assert rewards.tolist() == [[-0.5, 3.5, 0.0]]


def test_the_policy_loss_clips_only_in_the_favoured_direction():
    loss = losses.policy_loss(T([2.0, 2.0, 0.5, 0.5]).log(), T([1.0, -1.0, 1.0, -1.0]), (0.2, 0.2))
    assert loss.tolist() == pytest.approx([-1.2, 2.0, -0.5, 0.8])


def test_the_value_loss_takes_the_worse_of_clipped_and_not():
    assert losses.value_loss(T([1.0, -1.0]), torch.zeros(2), torch.ones(2), 0.2).tolist() == pytest.approx(
        [0.32, 2.0]
    )


def test_only_a_greater_wish_to_end_early_costs_anything():
    loss = losses.early_end_loss(T([-3.0, 0.0, math.log(3)]), torch.zeros(3))
    assert loss.tolist() == pytest.approx([0, 0, 0.5 * math.log(4 / 3)], abs=1e-6)


def whitened(values, answers):
    whiten = Whitener()
    whiten.observe(sum(values), sum(value**2 for value in values), len(values), answers)
    return whiten(T(values))


def test_a_full_batch_is_whitened_on_itself():
    assert whitened([1.0, 5.0], answers=8).tolist() == [-1.0, 1.0]
    assert whitened([3.0, 3.0], answers=8).tolist() == [0.0, 0.0]


def test_a_lone_good_answer_keeps_a_positive_advantage():
    assert (whitened([0.8, 0.9, 1.0], answers=1) > 0.5).all()


@seeded
@given(scores, st.floats(-1e4, 1e4), st.floats(1e-3, 1e3))
def test_calibration_removes_offset_and_scale(raw, offset, scale):
    plain, moved = Calibration(), Calibration()
    plain.observe(raw)
    moved.observe([scale * score + offset for score in raw])
    assert [moved(scale * score + offset) for score in raw] == pytest.approx(
        [plain(s) for s in raw], abs=1e-6
    )


def test_a_reward_the_reference_never_earns_is_scaled_when_it_first_appears():
    calibration = Calibration()
    calibration.observe([0.0, 0.0, math.nan])
    calibration.observe([0.0, 200.0])
    calibration.observe([0.0, 999.0])
    assert calibration(100.0) == 0.5


def test_outliers_keep_their_order_unless_a_clip_is_asked_for():
    assert 5 < limit(6.0, None) < limit(600.0, None) < 12
    assert (limit(-11.5, 5.0), limit(3.0, None)) == (-5.0, 3.0)


@seeded
@given(scores, st.data())
def test_a_degenerate_answer_ranks_below_every_real_one(signals, data):
    bad = [True, False] + [data.draw(st.booleans()) for _ in signals[2:]]
    ranked = list(zip(demote(signals, bad, 1.0), bad, strict=True))
    assert max(s for s, is_bad in ranked if is_bad) <= min(s for s, is_bad in ranked if not is_bad) - 1


def test_the_kl_coefficient_follows_its_target():
    high, low, fixed = KLController(0.1, 6.0), KLController(0.1, 6.0), KLController(0.1, None)
    for controller, kl in ((high, 60.0), (low, 0.0), (fixed, 60.0)):
        controller.observe(kl)
    assert [c.coefficient() for c in (high, low, fixed)] == pytest.approx([0.11, 0.098, 0.1])
    assert KLController(0.0, None).coefficient(tightness=1) == 0.1


def test_approximate_kl_is_zero_at_rest_and_never_negative():
    assert approximate_kl(T([0.0, 1.0, -1.0])).tolist() == pytest.approx([0, math.e - 2, 1 / math.e])


@pytest.mark.parametrize(
    ("schedule", "factors"),
    [
        ("constant", [1, 1, 1, 1]),
        ("constant_with_warmup", [0.5, 1, 1, 1]),
        ("linear", [0.5, 1, 1, 0.25]),
        ("cosine", [0.5, 1, 1, 0.14645]),
    ],
)
def test_schedules(schedule, factors):
    assert [learning_rate_factor(schedule, step, 2, 6) for step in (1, 2, 3, 6)] == pytest.approx(
        factors, abs=1e-5
    )


def test_a_degenerate_answer_with_no_score_ranks_last_and_a_real_one_is_left_out():
    signals = demote([math.nan, math.nan, -3.0, 0.5, -1.0], [True, False, True, False, False], 1.0)
    assert math.isnan(signals.pop(1)) and signals == [-4.0, -4.0, 0.5, -1.0]
