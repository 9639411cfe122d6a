"""What is read of each layout, and which of its tokens are learned."""

import json

import pytest

from rlhf.core.errors import InputError
from rlhf.data.answers import ANSWERS
from rlhf.data.prompts import load_prompts
from tests.data.helpers import PLAIN, byte_tokenizer, load, texts, write_jsonl
from tests.stages.helpers import shown

TEMPLATE = (
    "{% for m in messages %}[{{ m.role }}]{{ m.content }}</s>\n{% endfor %}"
    "{% if add_generation_prompt %}[assistant]{% endif %}"
)
CHAT = byte_tokenizer(chat_template=TEMPLATE)
HH = "\n\nHuman: q\n\nAssistant:"


def turns(*texts, first="user"):
    roles = ["user", "assistant"] if first == "user" else ["assistant", "user"]
    return [{"role": roles[index % 2], "content": text} for index, text in enumerate(texts)]


@pytest.mark.parametrize(
    ("row", "expected"),
    [
        ({"prompt": "q", "completion": " a"}, "<s>q⟦ a</s>⟧"),
        ({"Question": "q", "Answer": 4}, "<s>q⟦4</s>⟧"),
        ({"prompt": "q", "completion": " a</s>"}, "<s>q⟦ a</s>⟧"),
        ({"instruction": "i", "input": "x", "output": " o", "text": "all"}, "<s>i\n\nx⟦ o</s>⟧"),
        ({"instruction": "i", "instances": [{"input": "x", "output": " o"}]}, "<s>i\n\nx⟦ o</s>⟧"),
        ({"text": "ab"}, "<s>⟦ab</s>⟧"),
        ({"prompt": "q", "response": " r", "chosen": " c", "rejected": " r"}, "<s>q⟦ c</s>⟧"),
        ({"chosen": f"{HH} yes", "rejected": f"{HH} you"}, f"<s>{HH}⟦ yes</s>⟧"),
        ({"chosen": "It is blue", "rejected": "It is black"}, "<s>It is⟦ blue</s>⟧"),
        ({"messages": turns("q", "a", "r", "b")}, f"<s>{HH}⟦ a</s>⟧\nHuman: r\n\nAssistant:⟦ b</s>⟧"),
    ],
)
def test_layouts_without_a_template(read, row, expected):
    assert shown(read([row])) == [expected]


TWO_ANSWERS = "[user]q</s>\n[assistant]⟦a</s>⟧\n[user]r</s>\n[assistant]⟦b</s>⟧"


@pytest.mark.parametrize(
    ("row", "expected"),
    [
        ({"prompt": "q", "completion": "a"}, "[user]q</s>\n[assistant]⟦a</s>⟧"),
        ({"messages": turns("q", "a", "r", "b", "unanswered")}, TWO_ANSWERS),
        ({"prompt": "q", "messages": json.dumps(turns("q", "a", "r", "b"))}, TWO_ANSWERS),
        ({"chosen": turns("q", "a", "r", "b"), "rejected": turns("q", "a", "r", "c")}, TWO_ANSWERS),
        (
            {"prompt": turns("q", "a", "r"), "completion": turns("b", first="assistant")},
            TWO_ANSWERS.replace("⟦a</s>⟧", "a</s>"),
        ),
        ({"system": "s", "messages": turns("q", "a")}, "[system]s</s>\n[user]q</s>\n[assistant]⟦a</s>⟧"),
        ({"text": "ab"}, "<s>⟦ab</s>⟧"),
        ({"conversation": "ab"}, "<s>⟦ab</s>⟧"),
        ({"prompt": turns("q", "a"), "chosen": turns("r", "b"), "rejected": turns("r", "c")}, TWO_ANSWERS),
        (
            {"prompt": [{"role": "system", "content": "s"}], "completion": turns("q", "a")},
            "[system]s</s>\n[user]q</s>\n[assistant]⟦a</s>⟧",
        ),
    ],
)
def test_layouts_with_a_template(read, row, expected):
    assert shown(read([row], tokenizer=CHAT)) == [expected]


def test_turns_that_a_template_rewrites_are_learned_as_they_were_first_written(read):
    forgetful = TEMPLATE.replace("m.content", "m.content if loop.last else m.content[-1]")
    task = read(
        [{"messages": turns("q", "think a", "r", "b")}], tokenizer=byte_tokenizer(chat_template=forgetful)
    )
    example = task.example(task.data.train[0])
    assert len(example.spans) == 2
    assert CHAT.decode(example.targets) == "think a</s>b</s>"


def test_a_text_file_and_a_table(read, tmp_path):
    (tmp_path / "a.txt").write_text("one\ntwo\n")
    (tmp_path / "a.csv").write_text("article,summary\nlong,short\n")
    assert shown(read(tmp_path / "a.txt")) == ["<s>⟦one</s>⟧", "<s>⟦two</s>⟧"]
    named = read(tmp_path / "a.csv", "data.column=article", "data.answer_column=summary")
    assert shown(named) == ["<s>long⟦short</s>⟧"]


@pytest.mark.parametrize("nothing", ["</s>", " <|endoftext|></s>\n"])
def test_an_answer_of_end_markers_alone_is_not_learned(read, nothing):
    task = read([{"prompt": "q", "completion": answer} for answer in ("?", nothing)])
    assert shown(task) == ["<s>q⟦?</s>⟧"] and "1 row with an empty answer" in " ".join(task.data.notes)
    (conversation,) = shown(read([{"messages": turns("q", nothing, "r", "b")}], tokenizer=CHAT))
    assert conversation.count("⟦") == 1 and "⟦b</s>⟧" in conversation


def test_rows_that_are_cut_or_left_out_are_counted(read):
    rows = [("q", "abcd"), ("q", "abcdef"), ("q" * 9, "a"), ("q", " "), ("q", None)]
    rows += [("q", "a" * 200_000), ("q", "\ud83d")]
    task = read([{"prompt": prompt, "completion": answer} for prompt, answer in rows], "data.max_tokens=7")
    assert shown(task) == ["<s>q⟦abcd</s>⟧", "<s>q⟦abcde⟧"]
    events = ("Cut 1 row", "1 row with no room", "1 row with an empty answer", "1 row with a missing answer")
    events += ("1 row of over 102,400 characters", "1 row holding half of a Unicode character")
    assert all(event in " ".join(task.data.notes) for event in events)


@pytest.mark.parametrize(
    ("row", "expected"),
    [
        ({"prompt": "q", "chosen": " a", "rejected": ""}, "<s>q a ⟦beats⟧ <s>q"),
        ({"prompt": "q", "chosen": "q a", "rejected": "q b"}, "<s>q a ⟦beats⟧ <s>q b"),
        ({"chosen": "Good", "rejected": "Bad"}, "<s>Good ⟦beats⟧ <s>Bad"),
        ({"prompt": "q", "chosen": turns("q", "a"), "rejected": turns("q", "b")}, "<s>q a ⟦beats⟧ <s>q b"),
        (
            {"chosen": turns("q", "a", "r", "b"), "rejected": turns("q", "c")},
            f"<s>{HH} a\n\nHuman: r\n\nAssistant: b ⟦beats⟧ <s>q c",
        ),
    ],
)
def test_pairs(read, row, expected):
    assert shown(read([row], task="reward", tokenizer=byte_tokenizer())) == [expected]


def test_pairs_that_cannot_be_told_apart_are_counted_and_left_out(read):
    sides = [("a", "b"), ("a", "a"), ("a" + "x" * 9, "b" + "x" * 9), ("x" * 9 + "a", "x" * 9 + "b")]
    rows = [{"prompt": "q", "chosen": chosen, "rejected": rejected} for chosen, rejected in sides]
    task = read(rows, "data.max_tokens=8", task="reward", tokenizer=byte_tokenizer())
    events = (
        "1 row whose two answers are identical",
        "1 row whose two answers become identical",
        "Cut 1 row",
    )
    assert all(event in " ".join(task.data.notes) for event in events)
    assert task.examples == 2


@pytest.mark.parametrize(
    ("task", "row", "message"),
    [
        ("sft", {"prompt": "q", "label": "a"}, "no column of answers.*data.answer_column"),
        ("sft", {"instruction": "i", "instances": {"output": ["a"]}}, "1 row with a missing answer"),
        ("sft", {"question": "q", "answer": True}, "not True. Write the answer.*data.answer_column"),
        ("reward", {"prompt": "q", "chosen": True, "rejected": False}, r"Write the answer as text\.$"),
        ("reward", {"prompt": "q", "chosen": "a"}, "need the columns 'chosen' and 'rejected'"),
        ("reward", {"chosen": "a", "rejected": "b", "margin": "wide"}, "line 1: the margin 'wide'"),
        ("reward", {"chosen": "a", "rejected": turns("q", "a")}, "Write both alike"),
    ],
)
def test_bad_rows(read, task, row, message):
    with pytest.raises(InputError, match=message):
        read([row], task=task, tokenizer=byte_tokenizer())


def test_no_prompt_is_in_two_stages_or_both_trained_on_and_held_out(read):
    rows = [{"chosen": f"p{n % 60} good{n}", "rejected": f"p{n % 60} bad"} for n in range(120)]
    options = ("data.shares=1,1,1", "data.held_out=0.2")
    tasks = [read(rows, *options, task=task, tokenizer=byte_tokenizer()) for task in ("sft", "reward")]
    sets = [*(task.data for task in tasks), load_prompts(tasks[0].config.data, PLAIN, 0)]
    parts = [{row.text for row in rows} for data in sets for rows in (data.train, data.held_out)]
    assert all(parts) and sum(map(len, parts)) == len(set().union(*parts)) == 60
    assert len(sets[1].held_out) == 2 * len(parts[3])
    assert ANSWERS not in sets[2].train[0].columns


@pytest.mark.parametrize(
    "row", [{"prompt": "new"}, {"messages": turns("new")}, {"chosen": "new a", "rejected": "new b"}]
)
def test_rl_on_a_share_holds_out_prompts_with_or_without_answers(pairs, tmp_path, row):
    data = load(pairs, shares="3,4,3", held_out_path=write_jsonl(tmp_path / "own.jsonl", [row]))
    assert texts(data.held_out) == ["new"]


def test_a_choice_between_columns_of_answers_is_said(read):
    rows = [{"problem": "q", "solution": " since", "answer": " 4"}]
    assert "from 'answer', not from 'solution'" in " ".join(read(rows).data.notes)
    chosen = read(rows, "data.answer_column=solution")
    assert shown(chosen) == ["<s>q⟦ since</s>⟧"] and not chosen.data.notes


def test_no_empty_answer_is_taught_by_an_empty_turn_or_a_tool_call(read):
    task = read([{"messages": turns("q", "", "r", "b")}], tokenizer=CHAT)
    assert shown(task) == [TWO_ANSWERS.replace("⟦a</s>⟧", "</s>")]
    call = {"role": "assistant", "tool_calls": [{"function": {"name": "f"}}]}
    with pytest.raises(InputError, match="1 row with a tool call"):
        read([{"prompt": "q", "chosen": [call], "rejected": "no"}], task="reward", tokenizer=byte_tokenizer())
