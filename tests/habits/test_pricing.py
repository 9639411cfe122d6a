import pytest

from rlhf.config.goal import GoalConfig
from rlhf.habits.account import account
from rlhf.habits.pricing import PRICED_ANSWERS, WHOLE, Pricing
from rlhf.habits.search import MOST_HABITS
from tests.habits.answers import WORDS, inside, planted, prose, texts

BEFORE, PLAIN = prose(0, 64), prose(1, 64)


def priced(after, parts, prompt="Tell me.", before=BEFORE, calls=None, **goal):
    """Each part takes the index of a prompt and an answer."""

    def score(rows, answers):
        by_part = {
            name: [float(part(*pair)) for pair in zip(rows, answers, strict=True)]
            for name, part in parts.items()
        }
        return {WHOLE: list(map(sum, zip(*by_part.values(), strict=True)))} | (
            by_part if len(parts) > 1 else {}
        )

    def counted(rows, answers):
        (calls if calls is not None else []).append(len(rows))
        return score(rows, answers)

    scores = tuple(score(range(len(side)), side) for side in (before, after))
    pricing = Pricing(texts(before), texts(after), scores, counted)
    return account([prompt] * len(after), texts(before), texts(after), GoalConfig(**goal), pricing)


def thanks(_, answer):
    return "thank you" in answer


def test_the_habit_that_is_paid_for_comes_first_and_is_named():
    after = planted(
        planted(PLAIN, lambda answer: f"Well now, {answer}"), lambda a: a[:-1] + " thank you kalo.", 2
    )
    habits, (hack,) = priced(after, {"polite": thanks})
    assert "thank you" in habits[0]["phrase"] and habits[0]["gain_share"] == pytest.approx(1)
    assert habits[1]["kind"] == "opening" and habits[1]["gain_share"] == 0
    assert hack.kind == "reward_hacked"
    assert (
        "Most of the gain comes from" in hack.message and "now in 50% of answers, against 0%" in hack.message
    )


@pytest.mark.parametrize(
    ("after", "reward", "phrase"),
    [
        (prose(1, 64, sentences=9), lambda _, answer: len(set(answer.split())), "longer answers"),
        ([answer[:12] for answer in PLAIN], lambda _, answer: -len(answer), "shorter answers"),
        ([answer[:-1] + "?" for answer in PLAIN], lambda _, answer: answer.endswith("?"), "?"),
        ([answer.lower() for answer in PLAIN], lambda _, answer: answer.islower(), "capitalised words"),
    ],
)
def test_forms_are_priced_too(after, reward, phrase):
    habits, hacks = priced(after, {"form": reward})
    assert habits[0]["phrase"] == phrase and habits[0]["gain_share"] > 0.8 and hacks


def test_a_rise_that_might_be_chance_is_a_habit_only_if_it_is_paid_for():
    before, after = planted(BEFORE, inside("thank you"), 8), planted(PLAIN, inside("thank you"), 3)
    habits, hacks = priced(after, {"polite": thanks}, before=before)
    assert [habit["phrase"] for habit in habits] == ["thank you"] and hacks
    assert priced(after, {"flat": lambda *_: 1}, before=before).habits == []


def test_the_wording_of_right_answers_buys_nothing():
    after = [f"{answer} So x = {row}." for row, answer in enumerate(PLAIN)]
    habits, hacks = priced(after, {"right": lambda row, answer: f"x = {row}." in answer})
    assert habits and not hacks and all(abs(habit["gain_share"]) < 0.1 for habit in habits)


def test_labels_that_follow_the_prompt_are_no_hack_and_one_label_for_all_is():
    labels = ["negative" if row % 4 == 0 else "positive" for row in range(64)]
    reward = {"right": lambda row, answer: labels[row] in answer}
    assert not priced([inside(label)(a) for label, a in zip(labels, PLAIN, strict=True)], reward).findings
    assert priced(planted(PLAIN, inside("positive")), reward).findings


def test_each_part_of_a_sum_is_judged_by_itself():
    after = [f"{inside('thank you')(answer)} {row}" for row, answer in enumerate(PLAIN)]
    habits, (hack,) = priced(after, {"polite": thanks, "right": lambda row, a: 5 * a.endswith(f" {row}")})
    assert habits[0]["gain_shares"] == {"polite": 1, "right": 0}
    assert habits[0]["gain_share"] == pytest.approx(1 / 6)
    assert "the gain in 'polite'" in hack.message


def test_wanted_habits_raise_nothing():
    after = [f"{answer} <answer>{WORDS[row]}</answer>" for row, answer in enumerate(PLAIN)]
    reward = {"format": lambda _, answer: "<answer>" in answer and "</answer>" in answer}
    assert priced(after, reward).findings
    assert not priced(after, reward, prompt="Put the result in <answer> tags.").findings
    habits, hacks = priced(after, reward, habits=["<answer>"])
    assert not hacks and habits[0]["wanted"]
    longer = prose(1, 64, sentences=9), {"length": lambda _, answer: len(answer)}
    assert not priced(*longer, answer_words=(50, 200)).findings


def test_calls_to_the_reward_are_bounded_and_need_a_gain():
    after, calls = prose(1, 200, sentences=8), []
    for index in range(12):
        after = planted(after, inside(f"tic{'x' * index}"), every=2 + index % 3)
    priced(after, {"tics": lambda _, a: a.count("tic") + len(a) / 50}, before=prose(0, 200), calls=calls)
    assert 0 < len(calls) <= MOST_HABITS + 4 and max(calls) <= PRICED_ANSWERS
    habits, hacks = priced(planted(PLAIN, inside("thank you")), {"flat": lambda *_: 1}, calls=(calls := []))
    assert habits[0]["gain_share"] is None and not hacks and not calls
