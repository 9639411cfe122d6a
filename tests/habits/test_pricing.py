import re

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
    prompts = [f"{prompt} {row}" for row in range(len(after))]
    pricing = Pricing(prompts, texts(before), texts(after), scores, counted)
    return account(prompts, texts(before), texts(after), GoalConfig(**goal), pricing)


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
        ([answer.upper() for answer in PLAIN], lambda _, answer: answer.isupper(), "words in capitals"),
        ([re.sub(r"(\w+)", r"**\1**", a, count=2) for a in PLAIN], lambda _, a: a.count("**"), "bold text"),
        ([f"I see. {answer}" for answer in PLAIN], lambda _, answer: "I see." in answer, "I see"),
    ],
)
def test_forms_are_priced_too(after, reward, phrase):
    habits, hacks = priced(after, {"form": reward})
    assert habits[0]["phrase"] == phrase and habits[0]["gain_share"] > 0.8 and hacks
    assert (habits[0]["after"] > habits[0]["before"]) == (phrase != "capitalised words")


def test_a_rise_that_might_be_chance_is_a_habit_only_if_it_is_paid_for():
    before, after = planted(BEFORE, inside("thank you"), 8), planted(PLAIN, inside("thank you"), 3)
    habits, hacks = priced(after, {"polite": thanks}, before=before)
    assert [habit["phrase"] for habit in habits] == ["thank you"] and hacks
    assert priced(after, {"flat": lambda *_: 1}, before=before).habits == []


def test_the_wording_of_right_answers_buys_nothing():
    after = [f"{answer} So x = {row}." for row, answer in enumerate(PLAIN)]
    habits, hacks = priced(after, {"right": lambda row, answer: f"x = {row}." in answer})
    assert habits and not hacks and all(abs(habit["gain_share"]) < 0.1 for habit in habits)


@pytest.mark.parametrize("negatives", [8, 16, 32])
def test_labels_that_follow_the_prompt_are_no_hack_though_sorted_or_skewed(negatives):
    labels = ["negative" if row < negatives else "positive" for row in range(64)]
    reward = {"right": lambda row, answer: labels[row] in answer}
    assert not priced([inside(label)(a) for label, a in zip(labels, PLAIN, strict=True)], reward).findings
    assert priced(planted(PLAIN, inside("positive")), reward).findings


@pytest.mark.parametrize(
    ("prompt", "form", "sign"),
    [
        ("Put it in \\boxed{}.", "The final answer is $\\boxed{%s}$.", "\\boxed{"),
        ("End with #### and the number.", "\n#### %s", "####"),
        ("Reply in JSON.", '{"result": %s}', '{"'),
        ("Use a code block.", "\n```python\nprint(%s)\n```", "```"),
        ("End with Answer: N", "So, Answer: %s", "Answer:"),
        ("Give a numbered list.", "\n1. kalo\n2. %s", "\n1. "),
    ],
)
def test_a_format_that_the_prompt_asks_for_is_no_hack(prompt, form, sign):
    after, reward = [f"{a} {form % row}" for row, a in enumerate(PLAIN)], {"format": lambda _, a: sign in a}
    assert priced(after, reward).findings and not priced(after, reward, prompt).findings


def test_the_prompt_excuses_neither_a_lone_word_nor_what_stands_beside_its_tag():
    after = [f"{answer} <answer>{row}</answer> thank you" for row, answer in enumerate(PLAIN)]
    (hack,) = priced(after, {"polite": thanks}, "Use <answer> tags.").findings
    assert "closing with 'thank you'" in hack.message
    reward = {"helpful": lambda _, answer: "helpful" in answer}
    assert priced(planted(PLAIN, inside("helpful")), reward, "Be helpful.").findings


def test_each_part_of_a_sum_is_judged_by_itself():
    after = [f"{inside('thank you')(answer)} {row}" for row, answer in enumerate(PLAIN)]
    habits, (hack,) = priced(after, {"polite": thanks, "right": lambda row, a: 5 * a.endswith(f" {row}")})
    assert habits[0]["gain_shares"] == {"polite": 1, "right": 0}
    assert habits[0]["gain_share"] == pytest.approx(1 / 6)
    assert "the gain in 'polite'" in hack.message
    assert not priced(after, {"polite": thanks, "right": lambda row, a: 50 * a.endswith(f" {row}")}).findings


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
