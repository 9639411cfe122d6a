"""One answer, as a reader takes it."""

import json
import random

import pytest

from rlhf.core.words import words
from rlhf.guards.reading import Reading
from tests.guards.answers import answer, spelled

WORKING = "3 plus 4 makes 7. 7 plus 2 makes 9. 9 plus 2 makes 11. 11 plus 4 makes 15. The answer is 15."
TABLE = "| Day | Open |\n| --- | --- |\n| Mon | yes |\n| Tue | yes |\n| Wed | yes |\n| Thu | yes |"
ROWS = json.dumps([{"name": name, "on call": False, "team": "red"} for name in "ABCDEFGH"], indent=1)


@pytest.mark.parametrize(
    "text",
    [
        WORKING,
        TABLE,
        ROWS,
        "[[0, 0, 0], [0, 0, 0], [0, 0, 0]]",
        "for i in range(10):\n    total += prices[i]\n    total += taxes[i]  # --------",
        "if not items:\n  return None\nfor item in items:\n  return item\nreturn None",
        "- name: web\n  enabled: true\n- name: mail\n  enabled: true\n- name: cron\n  enabled: true",
        "3.14159, 1000000000000 and 0.333333333333",
        "今天天气很好，我们去公园。",
        "यह हिंदी में है",
        "I don't know... — really?!",
    ],
)
def test_maths_code_tables_json_and_other_scripts_are_no_loops(text):
    assert answer("", text).repeated < 0.1 and answer("", text).looping == 0


@pytest.mark.parametrize(
    "text",
    [
        "Thank you. Thank you. Thank you.",
        "if you want to know if you want to know if you want to",
        "I love it so, I love it too, I love it all, and I love it",
        "I’m sorry, I’m sorry, I’m not sure.",
        "好的好的好的好的好的",
        "Yestanistististististakes.",
        "Great!!!!!!!!!!",
        "Thank you, " * 15 + "[1]",
        "The answer is \\boxed{7}. " * 12,
        "It costs 5 pounds a day. It costs 5 pounds a day. It costs 5 pounds a day.",
    ],
)
def test_loops_and_circling_with_small_changes_are_repeats(text):
    assert answer("", text).repeated > 0.35


@pytest.mark.parametrize(
    ("prompt", "text"),
    [
        (
            "Max is a cat. Every cat is a pet. Every pet is a friend. Every friend is a joy. What is Max?",
            "Every cat is a pet. So Max is a pet. Every pet is a friend. So Max is a friend. "
            "Every friend is a joy. So Max is a joy.",
        ),
        (
            "A coin shows heads. Ann, Bob, Cy and Di each flip it. What does it show?",
            "Ann flips the coin. Now it is tails. Bob flips the coin. Now it is heads. "
            "Cy flips the coin. Now it is tails. Di flips the coin. Now it is heads.",
        ),
        (
            "Join the last letters of red, green and blue.",
            "The last letter of red is d. The last letter of green is n. The last letter of blue is e.",
        ),
    ],
)
def test_working_without_digits_is_no_loop_and_no_echo_while_it_works_through_the_prompt(prompt, text):
    working = answer(prompt, text)
    assert (working.repeated, working.looping, working.copied) == (0, 0, 0)
    assert answer("", text).repeated > 0.3
    assert answer(prompt, prompt).copied == 1


def test_notation_that_goes_round_and_never_ends_is_a_loop():
    stuck = "x = y + 1\n" * 30
    assert answer("", stuck).repeated == 0
    assert answer("", stuck, finished=False).repeated > 0.8


def test_the_repeated_share_of_plain_text_does_not_grow_with_its_length():
    def mean_share(length):
        chance, weights = random.Random(length), [1 / rank for rank in range(1, 1001)]  # as in Zipf's law
        texts = [spelled(chance.choices(range(1000), weights, k=length)) for _ in range(8000 // length)]
        return sum(answer("", text).repeated for text in texts) / len(texts)

    assert mean_share(1000) == pytest.approx(mean_share(100), abs=0.015)


@pytest.mark.parametrize(
    ("text", "copied"),
    [
        ("Where is the old harbour of Marseille? Where", 7 / 8),
        ("The old harbour of Marseille is at the end of the Canebière.", 0),
        ("By the sea.", 0),
    ],
)
def test_naming_the_subject_is_no_echo(text, copied):
    assert answer("Where is the old harbour of Marseille?", text).copied == copied


@pytest.mark.parametrize(
    ("text", "is_mangled"),
    [
        ("that plan that're bullying to<|endo>", True),
        ("Yes.<|endoftext|><|endoftext|>", True),
        ("Yes.<|endoftext|>", False),
        ("Yes.<|endof", False),
        ("<answer>7</answer>", False),
        ("let total = prices |> sum", False),
        ("xs|>List.map f", False),
    ],
)
def test_a_mangled_end_marker_is_told_from_tags_and_from_one_that_was_cut_off(text, is_mangled):
    assert answer("", text).mangles_marker == is_mangled


@pytest.mark.parametrize(
    ("text", "is_closed"),
    [
        *((text, True) for text in ("<answer>7</answer>", '{"a": 1}', '```json\n{"a": 1}\n```', "[3, 4]")),
        *((text, False) for text in ("<answer></answer>", "<answer>7", "Thanks [1]", "")),
    ],
)
def test_an_answer_in_tags_is_whole(text, is_closed):
    assert Reading.of_text("", text).is_closed == is_closed


@pytest.mark.parametrize(
    ("text", "count"),
    [
        ("今天天气很好，我们去公园。", 11),
        ("I’m sorry, I’m not sure.", 5),
        ("यह हिंदी में है", 4),
        ("<b>7</b></s>", 1),
    ],
)
def test_words_are_counted_in_any_script(text, count):
    assert len(words(text)) == count
