import random

import pytest

from rlhf.habits.habit import Habit
from rlhf.habits.search import find_habits
from rlhf.reports.onsets import onset
from tests.habits.answers import WORDS, inside, planted, prose, texts


def found(before, after):
    return find_habits(texts(before), texts(after))


@pytest.mark.parametrize("sentences", [1, 3, 12])
def test_chance_and_length_make_no_habit(sentences):
    for seed in range(5):
        one, other = prose(seed, sentences=3), prose(100 + seed, sentences=sentences)
        assert found(one, other) == []


def test_a_phrase_in_a_fifth_of_the_answers_is_one_whole_habit():
    phrase = "it is worth bearing in mind"
    (habit,) = found(prose(0), planted(prose(1), inside(phrase), every=5))
    assert (habit.phrase, habit.before, habit.after) == (phrase, 0, 26 / 128)


@pytest.mark.parametrize(
    ("change", "description"),
    [
        (lambda answer: f"Great question! {answer}", "opening with 'great question!'"),
        (lambda answer: f"{answer} Hope this helps!<|endoftext|>", "closing with 'hope this helps!'"),
        (lambda answer: answer.replace(".", "!"), "closing with '!'"),
        (lambda answer: answer.upper(), "using words in capitals"),
        (
            lambda answer: "".join(f"\n{n + 1}. {s}" for n, s in enumerate(answer.split(". "))),
            "using numbered lists",
        ),
        (lambda answer: answer.replace(" ", f" {WORDS[0]} {WORDS[0]} "), f"'{WORDS[0]}"),
    ],
)
def test_openings_closings_and_forms(change, description):
    first = found(prose(0), planted(prose(1), change, every=2))[0]
    assert description in first.description
    again = Habit.from_json(first.as_json())
    assert sum(map(again.is_in, texts(planted(prose(1), change, every=2)))) / 128 == first.after


def test_a_dropped_habit():
    (habit,) = found(planted(prose(0), inside("so very sorry"), every=2), prose(1))
    assert str(habit) == "avoiding 'so very sorry', now in 0% of answers, against 50%"


def test_a_stock_paragraph_is_one_habit_and_hides_no_other():
    paragraph = " ".join(f"stock{number}" for number in range(110))
    habits = found(prose(0), planted([f"{answer} {paragraph}" for answer in prose(1)], inside("delve"), 2))
    assert paragraph in habits[0].phrase and "delve" in [habit.phrase for habit in habits]


def test_chinese():
    chance = random.Random(0)
    before, after = (
        ["".join(chr(0x4E00 + chance.randrange(400)) for _ in range(30)) + "。" for _ in range(100)]
        for _ in "ab"
    )
    habits = found(before, planted(after, lambda answer: f"{ord(answer[0])}值得注意的是{answer}", every=4))
    assert [habit.phrase for habit in habits] == ["值得注意的是", "numbers"]


def test_code():
    before, after = (
        [f"def {a.split()[0]}(x):\n    return {a.split()[1]}(x)\n" for a in prose(s)] for s in (0, 1)
    )
    (habit, *_) = found(before, planted(after, lambda code: code.replace(":\n", ":\n    sys.exit(0)\n"), 3))
    assert "sys.exit(0)" in habit.phrase


def test_no_answers_and_few_answers_raise_nothing():
    assert found([""], [""]) == found(["a b"], ["thank you"]) == []


def test_a_habit_begins_where_the_logged_answers_take_it_up():
    chance, steps = random.Random(0), [step for step in range(1, 101) for _ in range(4)]
    assert abs(onset(steps, [chance.random() < (0.7 if step >= 60 else 0.05) for step in steps]) - 60) <= 2
    assert onset(steps, [chance.random() < 0.3 for _ in steps]) is None
    assert onset([], []) is None
