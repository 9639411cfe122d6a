import csv

import pytest

from rlhf.core.errors import InputError
from tests.data.helpers import CHAT, PLAIN, byte_tokenizer, load, texts, write_jsonl


def said(role, content):
    return {"role": role, "content": content}


HI, HELLO, WHY = said("user", "Hi"), said("assistant", "Hello"), said("user", "Why?")
DIALOGUE = "\n\nHuman: Hi\n\nAssistant: Hello\n\nHuman: Why?\n\nAssistant:"
SHAREGPT = [
    {"from": "human", "value": "Hi"},
    {"from": "gpt", "value": "Hello"},
    {"from": "human", "value": "Why?"},
]


@pytest.fixture
def one(tmp_path):
    return lambda row, *args, **settings: load(
        write_jsonl(tmp_path / "p.jsonl", [row]), *args, **settings
    ).train[0]


@pytest.mark.parametrize(
    ("row", "text"),
    [
        ({"prompt": "  as written \n"}, "  as written \n"),
        ({"Question": "Why?", "answer": "So."}, "Why?"),
        ({"prompt": "mine", "chosen": DIALOGUE + " a", "rejected": DIALOGUE + " b"}, "mine"),
        ({"chosen": DIALOGUE + " So it is", "rejected": DIALOGUE + " So what\n\nAssistant: eh"}, DIALOGUE),
        (
            {"chosen": [HI, HELLO, WHY, HELLO], "rejected": [HI, HELLO, WHY, said("assistant", "No")]},
            DIALOGUE,
        ),
        ({"messages": [HI, HELLO, WHY, HELLO]}, DIALOGUE),
        ({"conversations": SHAREGPT}, DIALOGUE),
        ({"instruction": "Why?", "history": [["Hi", "Hello"]]}, DIALOGUE),
        ({"instruction": "Add", "input": "1 2", "output": "3"}, "Add\n\n1 2"),
        ({"instruction": "Sing", "input": ""}, "Sing"),
        ({"instruction": "Add", "instances": [{"input": "1 2", "output": "3"}]}, "Add\n\n1 2"),
        ({"instruction": "Hi", "system": "Be brief"}, "\n\nSystem: Be brief\n\nHuman: Hi\n\nAssistant:"),
    ],
)
def test_layouts_with_no_template(one, row, text):
    prompt = one(row)
    assert prompt.text == text
    assert PLAIN.decode(prompt.tokens) == f"<s>{text}"


@pytest.mark.parametrize(("frame", "opening"), [("<s> $A </s>", "<s>"), ("$A </s>", ""), ("$A", "")])
def test_no_end_token_is_appended(one, frame, opening):
    assert PLAIN.decode(one({"prompt": "Hi"}, byte_tokenizer(frame)).tokens) == f"{opening}Hi"


def test_a_written_bos_is_not_doubled(one):
    assert PLAIN.decode(one({"prompt": "<s>Hi"}).tokens) == "<s>Hi"


@pytest.mark.parametrize("value", ["Hi", [HI], [said("User", [{"type": "text", "text": "Hi"}])]])
def test_chat_template(one, value):
    prompt = one({"prompt": value}, CHAT)
    assert (prompt.text, prompt.messages) == ("Hi", [HI])
    assert CHAT.decode(prompt.tokens) == "<s>[user]Hi[assistant]"


def test_chat_template_off_leaves_plain_text_alone(one):
    prompt = one({"prompt": "Hi"}, CHAT, chat_template=False)
    assert (CHAT.decode(prompt.tokens), prompt.messages) == ("<s>Hi", None)


def test_a_lone_message_with_no_template_gets_the_cue(one):
    prompt = one({"messages": [HI]})
    assert (prompt.text, PLAIN.decode(prompt.tokens)) == ("Hi", "<s>\n\nHuman: Hi\n\nAssistant:")


def test_messages_in_a_csv_cell(tmp_path):
    with (tmp_path / "p.csv").open("w", newline="") as file:
        csv.writer(file).writerows([["messages"], [repr([HI, HELLO, WHY])]])
    assert texts(load(tmp_path / "p.csv").train) == [DIALOGUE]


def test_a_chosen_column_is_used_alone(one):
    prompt = one({"prompt": "no", "My Task": "yes"}, column="my task")
    assert (prompt.text, prompt.columns) == ("yes", {"prompt": "no"})


def test_every_prompt_has_every_column(tmp_path):
    rows = [{"prompt": "a", "gold": 1}, {"messages": [HI], "tags": ["x"]}, {"text": "not a prompt"}]
    loaded = load(write_jsonl(tmp_path / "p.jsonl", rows))
    assert [p.columns for p in loaded.train] == [{"gold": 1, "tags": None}, {"gold": None, "tags": ["x"]}]
    assert loaded.notes == [f"Left out 1 row with no prompt ({tmp_path / 'p.jsonl'}, line 3)."]


def test_rows_that_cannot_be_tokenized_are_counted(tmp_path):
    strict = byte_tokenizer(
        chat_template="{% if messages|length > 1 %}{{ raise_exception('One turn') }}{% endif %}ok"
    )
    rows = [{"prompt": "\ud83d"}, {"prompt": [HI, HELLO, WHY]}, {"prompt": "fine"}]
    loaded = load(write_jsonl(tmp_path / "p.jsonl", rows), strict)
    assert texts(loaded.train) == ["fine"]
    assert "half of a Unicode character" in loaded.notes[0] and "refuses: One turn" in loaded.notes[1]


def test_overlong_prompts_are_dropped_and_counted(tmp_path):
    rows = [{"prompt": "x" * size} for size in (9, 10, 11)]
    loaded = load(write_jsonl(tmp_path / "p.jsonl", rows), max_prompt_tokens=10)
    assert (texts(loaded.train), loaded.longest) == (["x" * 9], 10)
    assert "Left out 2 rows longer than data.max_prompt_tokens, 10" in loaded.notes[0]


@pytest.mark.parametrize(
    ("value", "tokenizer", "limit", "kept"),
    [
        ("one two three", PLAIN, 11, "<s>two three"),
        ("海の詩", PLAIN, 8, "<s>の詩"),
        (DIALOGUE, PLAIN, 50, "<s>\n\nHuman: Why?\n\nAssistant:"),
        ("\n\nHuman: one two three\n\nAssistant:", PLAIN, 28, "<s>\n\nHuman: three\n\nAssistant:"),
        ([said("user", "one two three")], PLAIN, 28, "<s>\n\nHuman: three\n\nAssistant:"),
        ("one two three", CHAT, 24, "<s>[user]three[assistant]"),
        ([said("system", "S"), HI, HELLO, WHY], CHAT, 40, "<s>[system]S[user]Why?[assistant]"),
        ([said("system", "S" * 50), WHY], CHAT, 40, "<s>[user]Why?[assistant]"),
    ],
)
def test_shortening_keeps_the_bos_and_the_cue(one, value, tokenizer, limit, kept):
    prompt = one({"prompt": value}, tokenizer, max_prompt_tokens=limit, overlong="shorten")
    assert tokenizer.decode(prompt.tokens) == kept
    assert prompt.text in kept or prompt.messages


def test_a_limit_that_the_template_fills_is_refused(one):
    with pytest.raises(InputError, match="template or cue alone fills"):
        one({"prompt": "Hi"}, CHAT, max_prompt_tokens=18, overlong="shorten")
