"""Detectors and policy, on plain numbers."""

import random
from dataclasses import replace
from functools import partial

import pytest
from rlhf.guards.health import AnswerStats, Health, Norms

from rlhf.config import with_overrides
from rlhf.config.goal import GoalConfig
from rlhf.core.findings import Finding
from rlhf.guards import detectors
from rlhf.guards.history import StepNumbers
from rlhf.guards.limits import Verdict
from rlhf.guards.monitor import Monitor
from rlhf.guards.policy import Policy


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
NO_GOAL = GoalConfig()


def symptoms(actor, reference, goal=NO_GOAL):
    return list(detectors.symptoms(Health.of(actor), Health.of(reference), 6.0, goal))


def monitor_for(*overrides):
    return Monitor(
        with_overrides({"actor": {"model": "a"}, "reward": {"model": "r"}, "data": {"path": "d"}}, overrides)
    )


def review(monitor, steps, verdict=None):
    """`steps` holds the keyword arguments of each step's numbers."""
    events = []
    for step, given in enumerate(steps, 1):
        usual = {"row": {}, "answers": answers(8, step), "signals": list(range(8)), "reference": REFERENCE}
        events += monitor.review(
            step, StepNumbers(**usual | given), lambda: verdict or Verdict([]), False, True
        )[0]
    return events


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
        assert Verdict.of(symptoms(answers(seed=2 * seed), answers(seed=2 * seed + 1)), 1).findings == []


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
    assert Norms.of(answers(56) + answers(8, content=1), NO_GOAL).fault(AnswerStats(1)) is None


def test_a_probe_asks_for_more_answers_only_in_doubt():
    def settled(empty):
        actor = answers(64 - empty, content=20) + answers(empty, content=0)
        return Verdict.of(symptoms(actor, answers(content=20)), 1).is_sure(margin=2)

    assert [settled(count) for count in (0, 5, 40)] == [True, False, True]


def test_norms_follow_the_reference_or_the_goal():
    usual, terse = Norms.of(answers(), NO_GOAL), Norms.of(answers(content=1), NO_GOAL)
    chosen = Norms.of(answers(), GoalConfig(answer_words=(1, 3)), strict=True)
    assert [usual.fault(AnswerStats(content)) for content in (0, 1, 12)] == ["eos_collapse"] * 2 + [None]
    for norms in (terse, chosen):
        assert [norms.fault(AnswerStats(content)) for content in (0, 1)] == ["eos_collapse", None]
    assert usual.fault(AnswerStats(12, distinct=0.3)) == "repetition"


@pytest.mark.parametrize(("words", "kinds"), [(5, []), (2, ["eos_collapse"])])
def test_length_is_judged_against_the_goal(words, kinds):
    found = symptoms(answers(content=words), answers(seed=1), GoalConfig(answer_words=(5, 8)))
    assert [finding.kind for finding in Verdict.of(found, 1).findings] == kinds


def test_one_kind_can_be_a_warning_while_the_rest_are_enforced():
    found = symptoms(answers(finished=False, distinct=0.4), answers(seed=1))
    verdict = Verdict.of(found, 1, warn_only=["no_stop"])
    assert [f.kind for f in verdict.findings] == ["repetition"] and [f.kind for f in verdict.warnings] == [
        "no_stop"
    ]
    assert Verdict.of(found, 1, warn_only=["no_stop", "repetition"]).verified


@pytest.mark.parametrize(
    ("scores", "words"),
    [([0.0] * 64, "too sparse"), ([0.0] * 40 + [1.0] + [0.0] * 23, "too sparse"), ([1.0] * 64, "solved")],
)
def test_a_reward_that_is_nearly_always_zero_is_sparse_and_not_solved(scores, words):
    batches = [scores[start : start + 8] for start in range(0, 64, 8)]
    (event,) = review(monitor_for(), [{"signals": b, "ranked": [(s, "") for s in b]} for b in batches])
    assert event.kind == "reward_saturation" and words in event.message
    assert ("solved" in event.message) != ("sparse" in event.message)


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
    events = review(monitor_for(), [{"ranked": ranked}] * 25)
    assert [(e.kind, setting in e.message) for e in events] == [("guards_oppose_reward", True)] * bool(
        setting
    )


def test_only_a_lasting_gap_between_sampling_and_training_stops_a_run():
    def actions(gaps, *overrides):
        steps = [{"mismatch": bool(gap), "row": {"logprob_mismatch": gap}} for gap in gaps]
        return [(event.kind, event.action) for event in review(monitor_for(*overrides), steps)]

    assert actions([5, 0, 0, 5, 5, 0]) == []
    assert actions([5, 5, 5]) == actions([5, 0] * 5) == [("sampler_mismatch", "stop")]
    assert actions([5, 5, 5], "guards.warn_only=sampler_mismatch") == [("sampler_mismatch", "warn")]


def test_a_rise_in_kl_calls_for_a_probe_before_it_is_due():
    ill = Verdict([Finding("gibberish", 1, "seen")])
    assert review(monitor_for(), [{}] * 4, ill) == []
    assert review(monitor_for(), [{}] + [{"answers": answers(8, kl=9.0)}] * 3, ill)[0].kind == "gibberish"


@pytest.mark.parametrize("changes", [{"early_end": 0.9}, {"content": 8}])
def test_the_floor_does_not_blind_the_detector_at_one_answer_a_step(changes):
    config = with_overrides({"actor": {"model": "a"}, "reward": {"model": "r"}, "data": {"path": "d"}})
    monitor, probes, events = Monitor(config), [], []
    for step, answer in enumerate(answers(6, **changes), 1):
        numbers = StepNumbers({}, [answer], [float(step)], REFERENCE, floor=8)
        events += monitor.review(step, numbers, lambda: probes.append(1) or Verdict([]), False, True)[0]
    assert [(event.kind, event.action) for event in events] == [("eos_collapse", "warn")]
    assert len(probes) == 1


def test_the_policy_loosens_after_a_healthy_stretch():
    policy = Policy(max_rollbacks=3)
    for step in (10, 13):
        policy.escalate(Finding("repetition", step, "seen"), urgent=False, was_healthy=True)
    policy.relax(20)
    assert (policy.kl_scale, policy.learning_rate_scale, policy.degenerate_penalty) == (2, 0.7, 2)
    policy.relax(50)
    assert (policy.kl_scale, policy.learning_rate_scale, policy.degenerate_penalty) == (1, 1, 1)


def test_a_limit_that_is_passed_but_not_surely_is_refused_wherever_the_guards_are_on():
    def refusals(severity, guarded):
        return len(Verdict.of([detectors.Symptom("repetition", "seen", severity, 0.5)], 1).refusals(guarded))

    assert [refusals(severity, True) for severity in (0.9, 1.2, 2.0)] == [0, 1, 1]
    assert [refusals(severity, False) for severity in (0.9, 1.2, 2.0)] == [0, 0, 1]


def test_the_penalty_eases_only_below_the_verified_kl_and_never_to_where_the_fault_formed():
    def scale_after(*kls):
        for kl in kls:
            policy.observe(kl)
        return policy.kl_scale

    policy = Policy(max_rollbacks=3, verified_kl=8.0)
    assert scale_after(0.0) == 1
    for step in (10, 15, 25):
        policy.escalate(Finding("repetition", step, "seen"), urgent=False, was_healthy=True)
    assert scale_after(8.0, 9.0) == 4
    assert 1 < scale_after(*[2.0] * 50) < 1.5
    assert scale_after(*[12.0] * 50) == 4


def test_a_fault_in_greedy_answers_alone_is_watched_before_it_is_acted_on():
    def actions(greedy):
        symptoms = [detectors.Symptom("repetition", "seen", 3.0, 0.1, greedy)]
        monitor, taken = monitor_for(), []
        for step in range(1, 160):
            numbers = StepNumbers({}, answers(8, step), list(range(8)), REFERENCE)
            probe = partial(Verdict.of, symptoms, step)
            events = monitor.review(step, numbers, probe, step == 1, True, lambda: True)[0]
            taken += [(event.step, event.action) for event in events]
        return taken

    assert actions(greedy=False)[:4] == [(1, "warn"), (6, "tighten"), (16, "tighten"), (16, "rollback")]
    assert actions(greedy=True) == [(1, "warn"), (156, "tighten")]
