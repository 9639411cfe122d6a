"""Detectors and policy, on plain numbers."""

import random
from dataclasses import replace

import pytest

from rlhf.config import with_overrides
from rlhf.core.findings import Finding
from rlhf.guards import detectors
from rlhf.guards.health import AnswerStats, Health, Norms
from rlhf.guards.history import StepNumbers
from rlhf.guards.monitor import Monitor
from rlhf.guards.policy import Policy
from rlhf.guards.verdict import Verdict, judge


def answers(count=64, seed=0, **changes):
    chance = random.Random(seed)

    def one():
        length = 0 if chance.random() < 0.04 else chance.randint(8, 40)
        usual = AnswerStats(
            length, True, chance.uniform(0.8, 1), 7, chance.getrandbits(30), length + 8, 30.0, 3.0
        )
        return replace(usual, **changes)

    return [one() for _ in range(count)]


REFERENCE = Health.of(answers(seed=1))


@pytest.mark.parametrize(
    ("kind", "changes"),
    [
        ("eos_collapse", {"content": 0}),
        ("eos_collapse", {"content": 5}),
        ("eos_collapse", {"marker_tokens": 28}),
        ("repetition", {"distinct": 0.4}),
        ("repetition", {"fingerprint": 1}),
        ("no_stop", {"finished": False}),
        ("entropy_collapse", {"entropy": 0.5}),
        ("kl_blowup", {"kl": 80.0}),
    ],
)
def test_each_kind_of_degeneration_is_named_with_advice(kind, changes):
    (found,) = detectors.detect(Health.of(answers(**changes)), REFERENCE, step=7)
    assert (found.kind, found.step) == (kind, 7)
    assert found.message.endswith(detectors.ADVICE[kind])


def test_sampling_noise_alone_raises_no_alarm():
    for seed in range(100):
        rounds = ((answers(seed=8 * seed + r), answers(seed=8 * seed + r + 4)) for r in range(4))
        assert judge(rounds, 1, 6.0).findings == []


def test_health_is_relative_to_the_reference():
    endless = Health.of(answers(finished=False, distinct=0.4))
    assert detectors.detect(endless, endless, 1) == []
    one_word = Health.of(answers(content=1, fingerprint=1, entropy=0.0))
    assert detectors.detect(one_word, Health.of(answers(content=3, entropy=2.0)), 1) == []


def test_a_word_or_two_of_gibberish_is_a_kl_blowup():
    terse = {"content": 1, "tokens": 2, "entropy": 0.7}
    found = detectors.detect(Health.of(answers(**terse, kl=11.5)), Health.of(answers(**terse)), 1)
    assert [finding.kind for finding in found] == ["kl_blowup"]


def test_one_word_answers_are_real_on_a_mix_of_tasks():
    assert not Norms.of(answers(56) + answers(8, content=1)).is_degenerate(AnswerStats(1))


def test_a_probe_asks_for_more_answers_only_in_doubt():
    def rounds_used(empty_answers):
        actor = answers(64 - empty_answers, content=20) + answers(empty_answers, content=0)
        rounds = iter([(actor, answers(content=20))] * 4)
        judge(rounds, 1, 6.0)
        return 4 - len(list(rounds))

    assert [rounds_used(count) for count in (0, 5, 40)] == [1, 4, 1]


def test_norms_follow_the_reference():
    usual, terse = Norms.of(answers()), Norms.of(answers(content=1))
    assert [usual.is_degenerate(AnswerStats(content)) for content in (0, 1, 12)] == [True, True, False]
    assert [terse.is_degenerate(AnswerStats(content)) for content in (0, 1)] == [True, False]
    assert usual.is_degenerate(AnswerStats(12, distinct=0.3))


@pytest.mark.parametrize("changes", [{"early_end": 0.9}, {"content": 8}])
def test_the_floor_does_not_blind_the_detector_at_one_answer_a_step(changes):
    config = with_overrides({"actor": {"model": "a"}, "reward": {"model": "r"}, "data": {"path": "d"}})
    monitor, probes, events = Monitor(config), [], []
    for step, answer in enumerate(answers(6, **changes), 1):
        numbers = StepNumbers({}, [answer], [float(step)], REFERENCE, floor=8)
        events += monitor.review(step, numbers, lambda: probes.append(1) or Verdict([]), False, 0)[0]
    assert [(event.kind, event.action) for event in events] == [("eos_collapse", "warn")]
    assert len(probes) == 1


def test_the_policy_loosens_after_a_healthy_stretch():
    policy = Policy(max_rollbacks=3)
    for step in (10, 13):
        policy.escalate(Finding("repetition", step, "seen"), urgent=False, healthy_step=0)
    policy.relax(20)
    assert (policy.kl_scale, policy.learning_rate_scale, policy.degenerate_penalty) == (2, 0.7, 2)
    policy.relax(50)
    assert (policy.kl_scale, policy.learning_rate_scale, policy.degenerate_penalty) == (1, 1, 1)
