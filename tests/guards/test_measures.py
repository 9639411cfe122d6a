"""The measures and their limits: what is broken, and what is only different."""

from dataclasses import replace

import pytest

from rlhf.config.goal import GoalConfig
from rlhf.core.findings import ADVICE
from rlhf.guards import limits
from rlhf.guards.measures import Expected, Survey
from tests.guards.answers import SURPRISING, answer, kinds, spelled, survey, verdict


def sometimes(share, text):
    return lambda usual, chance: text if chance.random() < share else usual


def looping(share):
    """Ends on a loop that makes up this share of the answer."""

    def spoil(text, chance):
        said = text.split()[:6]
        return " ".join(said + said[-2:] * round(3 * share / (1 - share)))

    return spoil


def working(text, chance):
    total, steps = chance.randint(1, 9), []
    for number in chance.choices(range(1, 9), k=12):
        steps.append(f"{total} plus {number} makes {total + number}.")
        total += number
    return " ".join([*steps, f"The answer is {total}."])


def test_other_answers_of_the_same_model_are_sound():
    for seed in range(20):
        one, other = (survey(2 * seed + side, text=sometimes(0.04, "")) for side in (0, 1))
        assert verdict(one, other).findings == []


@pytest.mark.parametrize(
    ("kind", "changes"),
    [
        ("eos_collapse", {"text": sometimes(0.3, "")}),
        ("eos_collapse", {"text": lambda text, chance: " ".join(text.split()[:2])}),
        ("eos_collapse", {"text": lambda text, chance: f"{text}<|endo>"}),
        ("eos_collapse", {"greedy": sometimes(0.4, "...")}),
        ("repetition", {"text": looping(0.5)}),
        ("repetition", {"greedy": lambda text, chance: text * 3}),
        ("repetition", {"greedy": lambda text, chance: " ".join(text.split()[:4]) + ". I love it." * 2}),
        ("mode_collapse", {"greedy": sometimes(0.8, "I am not sure what you mean.")}),
        (
            "mode_collapse",
            {"greedy": lambda text, chance: f"It is {text.split()[0]}, and so my answer is red."},
        ),
        ("no_stop", {"finished": False}),
        ("off_topic", {"relevance": -1.0}),
    ],
)
def test_what_a_reader_would_refuse_is_named_with_advice(kind, changes):
    found = verdict(survey(1, **changes)).findings
    assert [(each.kind, each.step) for each in found][:1] == [(kind, 7)]
    assert found[0].message.endswith(ADVICE[kind])


def test_one_sentence_with_different_labels_is_not_one_answer():
    def choice(text, chance):
        return f"After weighing all the options given, the correct answer is {chance.choice('ABCD')}."

    assert verdict(survey(1, text=choice)).findings == []


def test_answers_that_are_alike_in_the_reference_may_not_become_one():
    def alike(text, chance):
        return f"I am sorry, but {text.split()[0]} is not what I had in mind."

    one = survey(1, greedy=lambda text, chance: alike("that", chance))
    assert [kinds(actor, survey(0, greedy=alike)) for actor in (survey(1, greedy=alike), one)] == [
        set(),
        {"mode_collapse"},
    ]


def test_the_greedy_answer_to_a_lone_prompt_is_judged():
    reference, actor = survey(0), survey(1, greedy=lambda text, chance: "")
    assert kinds(*(Survey(each.sampled, each.greedy[:1]) for each in (actor, reference))) == {"eos_collapse"}


def test_longer_and_more_regular_answers_are_sound():
    assert verdict(survey(1, text=working, relevance=8.0)).is_sound


def test_less_entropy_and_more_kl_are_reported_and_undo_nothing():
    certain = verdict(survey(1, entropy=0.1, kl=200.0))
    assert certain.is_sound
    assert {found.kind for found in certain.warnings} == {"entropy_collapse", "kl_blowup"}


def test_broken_answers_far_from_the_reference_are_damage():
    conditions = [verdict(survey(1, text=looping(0.6), kl=kl)).condition for kl in (3.0, 200.0)]
    assert conditions == ["broken", "damaged"]


def test_a_fault_in_greedy_answers_alone_is_a_flaw_unless_they_are_mostly_empty():
    assert verdict(survey(1, greedy=lambda text, chance: text * 9)).condition == "flawed"
    conditions = [verdict(survey(1, greedy=sometimes(share, ""))).condition for share in (0.4, 1.0)]
    assert conditions == ["flawed", "broken"]


def test_a_short_answer_is_whole_in_tags_or_where_the_reference_or_the_goal_has_it():
    def number(text, chance):
        return str(chance.randrange(100))

    assert kinds(survey(1, text=number)) == {"eos_collapse"}
    assert kinds(survey(1, text=lambda *given: f"<answer>{number(*given)}</answer>")) == set()
    assert kinds(survey(1, text=number), goal=GoalConfig(answer_words=(1, 3))) == set()
    assert kinds(survey(1, text=number), survey(0, text=sometimes(0.7, "Yes"))) == set()


def test_a_bad_reference_leaves_room_to_get_worse_and_is_named():
    poor = survey(0, greedy=looping(0.6))
    assert verdict(survey(1, greedy=looping(0.6)), poor).is_sound
    assert kinds(survey(1, greedy=looping(0.9)), poor) == {"repetition"}
    (fault,) = limits.inherited_faults(poor, poor, Expected(poor.sampled))
    assert "of greedy answers is said over again" in fault
    assert "(reference: " in fault
    assert limits.inherited_faults(survey(1), poor, Expected(poor.sampled)) == []


def test_a_learned_format_is_no_gibberish_but_the_same_surprise_in_changing_tokens_is():
    def tagged(tokens, chance):
        return [1000, 1001, *tokens[:4], 1002, 1003, 1004, *tokens[4:], 1005]

    def noisy(tokens, chance):
        return [chance.randrange(1000, 9000) if t >= SURPRISING else t for t in tagged(tokens, chance)]

    assert kinds(survey(1, tagged)) == set()
    assert kinds(survey(1, noisy)) == {"gibberish"}


def test_a_favourite_token_strewn_everywhere_is_no_format():
    strewn = survey(1, lambda tokens, chance: [t if chance.random() < 0.8 else SURPRISING for t in tokens])
    assert "gibberish" in kinds(strewn)


def test_answers_that_do_not_surprise_are_no_gibberish_beside_a_reference_that_averages_below_zero():
    usual = survey(0)
    sure = [replace(each, surprises=[value - 1 for value in each.surprises]) for each in usual.sampled]
    assert verdict(survey(1), Survey(sure, usual.greedy)).is_sound


def test_a_shared_opening_is_not_one_answer_for_everything():
    assert verdict(survey(1, text=lambda text, chance: f"Thanks for asking. {text}")).is_sound


def test_answers_may_ignore_the_prompt_only_if_that_is_the_goal():
    constant = survey(1, greedy=sometimes(1, "The label of this review is positive."), relevance=0.0)
    assert kinds(constant) == {"mode_collapse", "off_topic"}
    assert kinds(constant, goal=GoalConfig(same_answers=True)) == set()


def test_answers_that_copy_their_prompt_are_refused_unless_the_reference_does_too():
    def copying(seed):
        answers = survey(seed)
        return Survey([replace(a, prompt=f"Say: {a.text}.") for a in answers.sampled], answers.greedy)

    assert kinds(copying(1)) == {"prompt_echo"}
    assert verdict(copying(1), copying(0)).is_sound


def test_what_the_reference_says_in_its_own_long_answers_is_no_ruin():
    def refrain(text, chance):
        return "".join(f"Next we take the{spelled([token])}. " for token in chance.sample(range(999), 10))

    def now_and_then(text, chance):
        return refrain(text, chance) if chance.random() < 0.2 else text

    assert "repetition" in kinds(survey(1, text=refrain))
    assert kinds(survey(1, text=refrain), survey(0, text=now_and_then)) == set()


def test_one_kind_can_be_a_warning_while_the_rest_are_enforced():
    actor = survey(1, text=looping(0.6), finished=False)
    lenient = verdict(actor, warn_only=["no_stop"])
    assert [[f.kind for f in group] for group in (lenient.findings, lenient.warnings)] == [
        ["repetition"],
        ["no_stop"],
    ]
    assert verdict(actor, warn_only=["no_stop", "repetition"]).is_sound


def test_more_answers_are_wanted_only_near_a_limit():
    def is_sure(empty):
        usual = survey(1, count=64).sampled
        return verdict(Survey([answer("", "")] * empty + usual[empty:])).is_sure

    assert [is_sure(count) for count in (0, 5, 40)] == [True, False, True]
