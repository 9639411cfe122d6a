"""The maths of GRPO and RLOO, and the replacing of flat groups."""

import itertools
import math
from types import SimpleNamespace

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from rlhf.algorithms.base import Experience, Minibatch, ScoredBatch
from rlhf.algorithms.registry import ALGORITHMS
from rlhf.config import Config, with_overrides
from rlhf.config.trl_keys import TRL_KEYS
from rlhf.engine.ranks import Ranks
from rlhf.rollout.sampler import Rollout
from rlhf.tasks.rl.batches import Batch, Draws, flat_group_share, replace_flat_groups
from tests.helpers import ROOT

seeded = settings(max_examples=40, derandomize=True, deadline=None, database=None)
six = st.lists(st.integers(-20, 20).map(lambda n: n / 10), min_size=6, max_size=6)
scales = st.sampled_from(["batch", "group", "none"])
names = st.sampled_from(["grpo", "rloo"])
NAN = math.nan


def config(*overrides):
    given = {"actor": {"model": "a"}, "reward": {"model": "r"}, "data": {"path": "p"}, "algorithm": "grpo"}
    return with_overrides(given, ["group.size=3", "train.batch_size=6", *overrides])


def algorithm(*overrides):
    chosen = config(*overrides)
    return ALGORITHMS[chosen.algorithm](chosen, None, None)


def advantages(signals, *overrides, kl=(0,) * 6, price=0.0):
    scored = {row: signal for row, signal in enumerate(signals) if math.isfinite(signal)}
    return list(algorithm(*overrides).advantages(scored, kl, price).values())


def loss_and_gradient(*overrides, ratios=(1, 1, 1, 1), price=0.0):
    """Two answers, of one token and of three, with advantages 1 and -1. The reference is half as likely."""
    method = algorithm("group.size=2", "generation.max_answer_tokens=5", *overrides)
    items = [Experience(SimpleNamespace(logprobs=torch.full((n,), -1.0)), 0.0) for n in (1, 3)]
    for item in items:
        item.reference = SimpleNamespace(logprobs=item.answer.logprobs - math.log(2))
    method.begin(ScoredBatch(dict(enumerate(items)), {0: 2.0, 1: 0.0}, [math.log(2), math.log(8)], price))
    logprobs = (torch.tensor(ratios).log() - 1).requires_grad_()
    total, clipped = method.policy_loss(items, logprobs, Minibatch([0, 1], answers=2, tokens=4))
    (total / 4).backward()
    return total.item() / 4, logprobs.grad.tolist(), int(clipped)


@pytest.mark.parametrize(
    ("overrides", "expected"),
    [
        ([], [-1, 0, 1, -2, -2, 4]),
        (["group.scale=group"], [-1, 0, 1, *(a / 12**0.5 for a in (-2, -2, 4))]),
        (["group.scale=batch"], [a / 5.2**0.5 for a in (-1, 0, 1, -2, -2, 4)]),
        (["algorithm=rloo"], [-1.5, 0, 1.5, -3, -3, 6]),
    ],
)
def test_advantages_by_hand(overrides, expected):
    assert advantages([1, 2, 3, 0, 0, 6], *overrides) == pytest.approx(expected, rel=2e-4)


def test_an_answer_with_no_score_leaves_a_smaller_group():
    assert advantages([1, NAN, 3, NAN, 7, NAN], "algorithm=rloo") == [-2, 2, 0]
    assert advantages([NAN, 5, NAN, NAN, NAN, NAN]) == [0]


@seeded
@given(names, scales, six)
def test_a_prompts_offset_changes_no_sign_and_a_groups_advantages_sum_to_zero(name, scale, signals):
    chosen = f"algorithm={name}", f"group.scale={scale}"
    found = advantages(signals, *chosen)
    assert [sum(found[:3]), sum(found[3:])] == pytest.approx([0, 0], abs=1e-9)
    shifted = advantages(
        [signal - 11.5 * (scale == "batch" or row < 3) for row, signal in enumerate(signals)], *chosen
    )
    assert shifted == pytest.approx(found, abs=1e-9)


@seeded
@given(names, scales, six, st.sampled_from([0.01, 0.1, 2.0]))
def test_every_advantage_is_zero_at_the_optimum_and_not_at_another_coefficients(name, scale, signals, price):
    chosen = f"algorithm={name}", f"group.scale={scale}"
    kl = [signal / price - row // 3 for row, signal in enumerate(signals)]  # less each prompt's log Z
    assert advantages(signals, *chosen, kl=kl, price=price) == pytest.approx([0] * 6, abs=1e-9)
    if len(set(signals[:3])) > 1:
        assert max(advantages(signals, *chosen, kl=kl, price=2 * price)) > 1e-3


@pytest.mark.parametrize("scale", ["batch", "group", "none"])
def test_equal_rewards_feel_the_kl_in_proportion_to_its_coefficient(scale):
    for price in (0, 0.001, 0.1):
        found = advantages([0.1] * 6, f"group.scale={scale}", kl=[0, 1, 2, 1, 1, 1], price=price)
        assert found == pytest.approx([price, 0, -price, 0, 0, 0], abs=1e-12)


def test_the_default_follows_the_expected_reward_where_a_groups_deviation_does_not():
    """A gamble that pays 10 one time in five is worth twice a sure 1. Three groups hold one of each."""

    def pull_to_the_gamble(*overrides):
        outcomes = itertools.product([(0.8, 0.0), (0.2, 10.0)], repeat=3)
        return sum(
            math.prod(chance for chance, _ in drawn)
            * sum(advantages([r for _, paid in drawn for r in (paid, 1.0)], "group.size=2", *overrides)[::2])
            for drawn in outcomes
        )

    assert pull_to_the_gamble("algorithm=rloo") == pytest.approx(3 * (2 - 1))
    assert pull_to_the_gamble() == pytest.approx(3 * (2 - 1) / 2)
    assert pull_to_the_gamble("group.scale=group") < pull_to_the_gamble("group.scale=batch") < 0


@pytest.mark.parametrize(
    ("average", "short", "long"),
    [("token", 1 / 4, 1 / 4), ("answer", 1 / 2, 1 / 6), ("constant", 1 / 10, 1 / 10), ("sum", 1 / 2, 1 / 2)],
)
@pytest.mark.parametrize("ratio", ["token", "sequence", "product"])
def test_on_policy_each_token_gets_its_advantage_times_its_weight(average, short, long, ratio):
    _, gradient, clipped = loss_and_gradient(f"group.average={average}", f"group.ratio={ratio}")
    assert gradient == pytest.approx([-short, long, long, long]) and clipped == 0


@pytest.mark.parametrize(
    ("overrides", "loss", "gradient", "clipped"),
    [
        ([], -1.2 + 0.8 + 1 + 1, [0, 0, 1, 1], 2),
        (["ppo.clip_high=0.28"], -1.25 + 0.8 + 1 + 1, [-1.25, 0, 1, 1], 1),
        (["group.ratio=sequence"], -1.2 + 3 * 0.9, [0, 0.9, 0.9, 0.9], 1),
        (["group.ratio=product"], -1.2 + 0.8, [0, 0, 0, 0], 4),
    ],
)
def test_clipping_by_hand(overrides, loss, gradient, clipped):
    found = loss_and_gradient(*overrides, ratios=(1.25, 0.9**3, 1, 1))
    assert [4 * value for value in (found[0], *found[1])] == pytest.approx([loss, *gradient], abs=1e-5)
    assert found[2] == clipped


@pytest.mark.parametrize(("corrected", "slope"), [(True, math.log(2)), (False, 0.5)])
def test_a_kl_in_the_loss_is_k3_and_is_not_in_the_reward_too(corrected, slope):
    loss, gradient, _ = loss_and_gradient("group.kl_in=loss", f"group.kl_correction={corrected}", price=0.1)
    assert loss == pytest.approx(2 / 4 + 0.1 * (math.log(2) - 0.5))
    assert gradient == pytest.approx([(push + 0.1 * slope) / 4 for push in (-1, 1, 1, 1)])


def test_the_flat_share_counts_groups_with_two_scores():
    assert flat_group_share([1, 1, 1, 0, 1, 0, 2, NAN, 2, 5, NAN, NAN], 3) == 2 / 3
    assert flat_group_share([NAN] * 6, 3) is None


def drawn(name, signals, ranks, fault=None):
    texts, rows = [f"{name}{row}" for row in range(len(signals))], ranks.share(range(len(signals)))
    own = ranks.share(texts)
    return Batch(Rollout(texts, None, texts, fault, rows, own, own), signals)


@pytest.mark.parametrize("size", [1, 2, 4])
def test_flat_groups_are_replaced_and_every_answer_stays_on_its_rank(size):
    draws = {"a": [1, 1, 1, 0, 0, NAN], "b": [2, 2, 2, 3, 4, 3], "c": [5, 6, 5, 7, 8, 7], "d": [1, 2] * 3}
    expected, held = ["b3", "b4", "b5", "c0", "c1", "c2"], {}
    for rank in range(size):
        batches = (drawn(name, signals, Ranks(rank, size)) for name, signals in draws.items())
        rollout, signals, replaced = replace_flat_groups(next(batches), batches, 3)
        assert (signals, replaced) == ([3, 4, 3, 5, 6, 5], 2)
        assert rollout.prompts == rollout.readings == expected
        assert rollout.reference == rollout.answers and next(batches).rollout.readings[0] == "d0"
        held |= dict(zip(rollout.rows, rollout.answers, strict=True))
    assert held == dict(enumerate(expected))


def test_a_fault_in_a_redraw_is_the_steps_fault():
    batches = iter([drawn("b", [NAN] * 3, Ranks(), "logits of the actor"), drawn("c", [1, 2, 3], Ranks())])
    assert (
        replace_flat_groups(drawn("a", [1] * 3, Ranks()), batches, 3).rollout.fault == "logits of the actor"
    )


def test_no_two_draws_share_random_numbers():
    draws = Draws(config("group.redraws=2"), range(100))
    starts = [draws.at(position, redraw)[1:] for position in (0, 6, 12) for redraw in range(3)]
    assert len({(stream, start + row) for stream, start in starts for row in range(6)}) == 9 * 6


def test_every_suggested_key_is_real_and_the_manual_suggests_the_same():
    lines = (ROOT / "docs" / "algorithms.md").read_text(encoding="utf-8").splitlines()
    rows = [line.split("|") for line in lines if line.startswith("| `")]
    for theirs, ours in TRL_KEYS.items():
        section, key = ours.split(".")
        assert key in Config.model_fields[section].annotation.model_fields
        assert all(f"`{ours}" in row[2] for row in rows if f"`{theirs}`" in row[1]), theirs
