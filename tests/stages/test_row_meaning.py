"""Nothing in a row is dropped in silence, and its marks are obeyed."""

import json

import pytest
from transformers import AutoConfig, AutoTokenizer

from rlhf.core.errors import InputError
from rlhf.engine.start import plain_engine
from rlhf.tasks.rl import origin
from rlhf.tasks.supervised.base import ROWS
from rlhf.tasks.supervised.setting_up import prepare_supervised, read_task
from tests.data.helpers import byte_tokenizer, load, write_jsonl
from tests.stages.helpers import run_stage, shown, stage_config
from tests.stages.test_answers import CHAT, HH, TWO_ANSWERS, turns

AGENT = byte_tokenizer(
    chat_template="{% for t in tools or [] %}({{ t.function.name }}){% endfor %}"
    "{% for m in messages if m.role in ('user', 'assistant', 'tool') %}[{{ m.role }}]{{ m.content }}"
    "{% for c in m.tool_calls %}{{ c.function.name }}{{ c.function.arguments | tojson }}{% endfor %}</s>"
    "{% endfor %}{% if add_generation_prompt %}[assistant]{% endif %}"
)
CALL = {"name": "rain", "arguments": {"city": "Oslo"}}
OLD_CALLS = {
    "openai": {
        "messages": [
            {"role": "user", "content": "q"},
            {
                "role": "assistant",
                "content": None,
                "function_call": CALL | {"arguments": json.dumps(CALL["arguments"])},
            },
            {"role": "function", "content": 0},
            {"role": "assistant", "content": "a"},
        ],
        "functions": [{"name": "rain"}],
    },
    "sharegpt": {
        "conversations": [
            {"from": "human", "value": "q"},
            {"from": "function_call", "value": json.dumps(CALL)},
            {"from": "observation", "value": "0"},
            {"from": "gpt", "value": "a"},
        ],
        "tools": '[{"name": "rain"}]',
    },
}


def notes(task):
    return " ".join(task.data.notes)


def marked(mark, last=None):
    question, wrong, *rest, right = turns("q", "a", "r", "b")
    return {"messages": [question, wrong | mark, *rest, right | (last or {})]}


@pytest.mark.parametrize(
    "mark",
    [
        {"weight": 0},
        {"weight": -1},
        {"loss": False},
        {"loss_weight": "0.0"},
        {"loss_scale": 0},
        {"train": "False"},
        {"training": False},
    ],
)
def test_a_marked_turn_is_read_and_not_learned(read, mark):
    task = read([marked(mark, {"weight": 1}), marked(mark, mark)], tokenizer=CHAT)
    assert shown(task) == [TWO_ANSWERS.replace("⟦a</s>⟧", "a</s>")]
    assert "marked turns of 1 row" in notes(task) and "1 row in which every answer is marked" in notes(task)


def test_a_weight_that_is_not_applied_is_named(read):
    task = read([marked({"weight": 0.5}), marked({"weight": "low"})], tokenizer=CHAT)
    assert shown(task) == [TWO_ANSWERS]
    assert "Gave the weight 1 to turns of 1 row" in notes(task) and "weight is no number" in notes(task)


@pytest.mark.parametrize(
    ("name", "bad", "good"),
    [
        ("label", 0, 1),
        ("label", "FALSE", "TRUE"),
        ("KTO tag", False, True),
        ("weight", "0", "1.0"),
        ("weight", -1, 1),
    ],
)
def test_rows_that_are_marked_as_bad_are_left_out_and_counted(read, name, bad, good):
    rows = [{"prompt": "q", "completion": text, name: mark} for text, mark in (("x", bad), ("a", good))]
    task = read(rows)
    assert shown(task) == ["<s>q⟦a</s>⟧"] and not task.data.unread_columns
    assert f"Left out 1 row that '{name}' marks as bad" in notes(task)
    assert read(rows, "data.conventions=false").data.unread_columns == [name]


@pytest.mark.parametrize(
    ("row", "labels"), [({"text": "ab"}, [0, 1]), ({"prompt": "q", "completion": "a"}, [0, 1, 2])]
)
def test_a_label_that_is_a_class_marks_nothing(read, row, labels):
    task = read([row | {"label": label} for label in labels])
    assert task.examples == len(labels) and task.data.unread_columns == ["label"]


def labelled(labels, answers=None, name="label"):
    answers = answers or [f"a{number}" for number in range(len(labels))]
    return [{"prompt": "q", "completion": a, name: label} for a, label in zip(answers, labels, strict=True)]


@pytest.mark.parametrize(
    "rows",
    [
        labelled([0, 1] * 2, ["negative", "positive"] * 2),
        labelled(["no", "yes"] * 2, ["negative", "positive"] * 2),
        labelled(["no", "yes", "maybe"] * 2),
        labelled([0] * 100 + [1, 2], ["sport"] * 100 + ["art", "law"]),
        labelled([1] * 100 + [2, 0]),
    ],
)
def test_no_class_is_lost(read, rows):
    task = read(rows)
    assert task.examples == len(rows) and task.data.unread_columns == ["label"]


def test_a_mark_that_turns_out_to_be_a_class_is_refused(read):
    with pytest.raises(InputError, match=r"line 101: 'label' is 2.*data\.conventions=false"):
        read(labelled([0] * 100 + [2]))


@pytest.mark.parametrize("name", ["label", "weight"])
def test_odd_cells_turn_off_no_mark(read, name):
    task = read(labelled(["(0/1)", 0, 1, "n/a", 1, "n/a", 0], name=name))
    assert shown(task) == ["<s>q⟦a2</s>⟧", "<s>q⟦a4</s>⟧"]
    assert f"3 rows whose '{name}' cannot be read" in notes(task) and "2 rows that" in notes(task)


@pytest.mark.parametrize("mark", [{"weight": 0}, {"kto_tag": False}])
def test_a_mark_that_first_appears_late_is_obeyed(read, mark):
    row = {"prompt": "q", "completion": "a"}
    assert read([row] * 101 + [row | mark] * 2).examples == 101


@pytest.mark.parametrize("missing", [{"prompt": None}, {"prompt": " "}, {}])
@pytest.mark.parametrize(
    ("task", "answers"),
    [
        ("sft", {"completion": "It is a"}),
        ("sft", {"completion": turns("It is a", first="assistant")}),
        ("reward", {"chosen": "It is a", "rejected": "It is b"}),
    ],
)
def test_a_row_with_no_prompt_is_left_out_and_counted(read, task, answers, missing):
    rows = [{"prompt": "q"} | answers, missing | answers]
    found = read(rows, task=task, tokenizer=CHAT)
    assert found.examples == 1 and "Left out 1 row with no prompt" in notes(found)
    assert read(rows, "data.conventions=false", task=task, tokenizer=CHAT).examples == 2


def test_an_empty_question_is_left_out_and_a_prompt_within_the_answers_is_not(read):
    task = read([{"messages": turns(text, "a", "r", "b")} for text in ("q", None)], tokenizer=CHAT)
    assert shown(task) == [TWO_ANSWERS] and "Left out 1 row with no prompt" in notes(task)
    sides = [("q", "a", "b"), (None, f"{HH} a", f"{HH} b"), (None, turns("q", "a"), turns("q", "b"))]
    rows = [dict(zip(("prompt", "chosen", "rejected"), side, strict=True)) for side in sides]
    assert read(rows, task="reward", tokenizer=CHAT).examples == 3
    task = read([{"prompt": "", "completion": "ab"}])
    assert shown(task) == ["<s>⟦ab</s>⟧"] and "since 'prompt' is empty" in notes(task)
    task = read([{"chosen": "Good", "rejected": "Bad"}], task="reward", tokenizer=CHAT)
    assert "Found no prompt in 1 row" in notes(task)


@pytest.mark.parametrize(("text", "call"), [({"loss": False}, {"loss": True}), ({}, {"weight": 0})])
def test_a_text_and_its_call_are_not_joined_over_their_marks(read, text, call):
    question, answer = turns("q", "a")
    called = {"role": "tool_call", "content": json.dumps(CALL)}
    rows = [{"messages": [question, answer | one, called | two]} for one, two in ((text, call), ({}, {}))]
    task = read(rows, tokenizer=AGENT)
    assert task.examples == 1 and "1 row in which the text and the calls of one turn differ" in notes(task)


def test_a_label_that_is_the_answer_marks_nothing(read):
    assert shown(read([{"prompt": "q", "label": 0}], "data.answer_column=label")) == ["<s>q⟦0</s>⟧"]


@pytest.mark.parametrize(
    ("task", "row", "unread"),
    [
        ("sft", {"question": "q", "context": "c", "answer": "a", "empty": ""}, ["context"]),
        ("sft", {"Question": "q", "Steps": "s", "Response": "a"}, ["Steps"]),
        (
            "sft",
            {"prompt": "q", "input": "i", "system_prompt": "s", "output": "a"},
            ["input", "system_prompt"],
        ),
        ("sft", {"prompt": "Be brief", "messages": turns("q", "a")}, ["prompt"]),
        ("sft", {"prompt": "q", "messages": turns("q", "a")}, []),
        ("sft", {"text": "ab", "title": "t"}, ["title"]),
        ("sft", {"instruction": "i", "input": "x", "output": "o", "system": "s"}, []),
        ("reward", {"prompt": "q", "chosen": "a", "rejected": "b", "margin": 1, "score": 0}, ["score"]),
        ("reward", {"chosen": "It is a", "rejected": "It is b", "source": "web"}, ["source"]),
        ("reward", {"chosen": "It is a", "rejected": "It is b", "model": "gpt-4-0613"}, ["model"]),
    ],
)
def test_the_columns_that_are_not_read(read, task, row, unread):
    assert read([row], task=task, tokenizer=CHAT).data.unread_columns == unread


def test_a_run_names_them(world, tmp_path):
    path = write_jsonl(tmp_path / "rows.jsonl", [{"question": "q", "context": "c", "answer": "a"}])
    config, said = stage_config("sft", world / "actor", path, tmp_path), []
    read_task(config, plain_engine(config)[0], said.append)
    assert "does not read the data's 'context'" in " ".join(said)


def test_a_field_of_an_answer_that_is_not_read_is_named(read):
    question, answer = turns("q", "a")
    task = read([{"messages": [question, answer | {"refusal": "no", "learn": False}]}], tokenizer=CHAT)
    assert all(f"the '{field}' of assistant messages" in notes(task) for field in ("refusal", "learn"))
    pair = {"prompt": "q", "chosen": [answer | {"thinking": "t"}], "rejected": "b"}
    assert "the 'thinking' of assistant messages" in notes(read([pair], task="reward", tokenizer=CHAT))


@pytest.mark.parametrize(
    "row",
    [
        {"human": "Is it warm?", "chosen": "It is", "rejected": "It is not"},
        {"human": turns("Is it warm?"), "chosen": turns("It is", first="assistant"), "rejected": "It is not"},
    ],
)
def test_a_question_in_an_unknown_column_is_not_dropped(read, row):
    with pytest.raises(InputError, match=r"'human' would not be read\. Set data\.column"):
        read([row], task="reward", tokenizer=CHAT)
    (pair,) = shown(read([row], "data.column=human", task="reward", tokenizer=CHAT))
    assert pair.startswith("[user]Is it warm?</s>\n[assistant]It is</s>")


@pytest.mark.parametrize("question", ["Define entropy", "2+2=?", "熵"])
def test_nor_is_a_short_one(read, question):
    with pytest.raises(InputError, match="'task' would not be read"):
        read([{"task": question, "chosen": "It is a", "rejected": "It is b"}], task="reward", tokenizer=CHAT)


@pytest.mark.parametrize(
    ("row", "settings"),
    [
        ({"messages": turns("q", "a"), "rejected_response": "b"}, ()),
        ({"messages": turns("q", "a"), "rejected_messages": turns("q", "b")}, ()),
        ({"query": "q", "response": "a", "rejected_response": "b"}, ()),
        (
            {
                "input": {"messages": turns("q")},
                "preferred_output": turns("a", first="assistant"),
                "non_preferred_output": turns("b", first="assistant"),
            },
            (),
        ),
        ({"prompt": "q", "Good": "a", "Bad": "b"}, ("data.chosen_column=good", "data.rejected_column=Bad")),
    ],
)
def test_other_layouts_of_pairs(read, row, settings):
    asked = "[user]q</s>\n[assistant]"
    task = read([row], *settings, task="reward", tokenizer=CHAT)
    assert shown(task) == [f"{asked}a</s>\n ⟦beats⟧ {asked}b</s>\n"] and not task.data.unread_columns
    assert shown(read([row], *settings, tokenizer=CHAT)) == [f"{asked}⟦a</s>⟧"]


def test_a_missing_column_of_a_pair_names_its_setting(read):
    with pytest.raises(InputError, match=r"data\.chosen_column and data\.rejected_column"):
        read([{"prompt": "q", "good": "a", "bad": "b"}], task="reward", tokenizer=CHAT)
    with pytest.raises(InputError, match=r"no column 'worse'.*data\.rejected_column"):
        read([{"prompt": "q", "chosen": "a"}], "data.rejected_column=worse", task="reward", tokenizer=CHAT)


@pytest.mark.parametrize("layout", OLD_CALLS)
def test_an_older_form_of_call_is_learned_and_its_result_read(read, tmp_path, layout):
    asked = '(rain)[user]q</s>[assistant]⟦rain{"city": "Oslo"}</s>⟧[tool]0</s>[assistant]'
    task = read([OLD_CALLS[layout]], tokenizer=AGENT)
    assert shown(task) == [f"{asked}⟦a</s>⟧"] and not task.data.notes and not task.data.unread_columns
    (prompt,) = load(tmp_path / "rows.jsonl", AGENT).train
    assert AGENT.decode(prompt.tokens) == asked.replace("⟦", "").replace("⟧", "")


def test_a_family_with_no_classifier_is_refused_for_that_before_any_stage(world, pairs, tmp_path):
    AutoConfig.for_model("lfm2", num_hidden_layers=1).save_pretrained(tmp_path / "model")
    AutoTokenizer.from_pretrained(world / "actor").save_pretrained(tmp_path / "model")
    for task in ("reward", "pipeline"):
        with pytest.raises(InputError, match="no sequence classifier for its family, lfm2"):
            run_stage(task, tmp_path / "model", pairs, tmp_path / task)


OLDER_ROWS = [{"prompt": "q", "completion": answer, "label": int(answer == "a")} for answer in "ax"]
AS_EARLIER_RELEASES_READ_THEM = {
    "sft": "b1323f15ff12cc9ab3f26350d6ad40da7f903b72c6b48905c709f1418176b163",
    "rl": "de4af021b702953247d354f7a070d46d0267de6876dfe1c1112bc65ee242e209",
}


def test_an_older_run_resumes_on_the_rows_that_it_had(world, tmp_path):
    path = write_jsonl(tmp_path / "rows.jsonl", OLDER_ROWS)
    config = stage_config("sft", world / "actor", path, tmp_path, "data.held_out=0")
    stored = {"task": "sft", ROWS: AS_EARLIER_RELEASES_READ_THEM["sft"]}
    task = prepare_supervised(config, plain_engine(config)[0], tmp_path, stored, print)
    origin.refuse_changes(stored, task.origin)
    assert task.examples == 2
    path = write_jsonl(tmp_path / "calls.jsonl", list(OLD_CALLS.values()))
    resumed = origin.with_stored_defaults(config, {"data.whole_rows": True}).data
    assert (
        load(path, AGENT, conventions=resumed.conventions).fingerprint == AS_EARLIER_RELEASES_READ_THEM["rl"]
    )


def test_an_older_run_whose_rows_are_now_left_out_is_told_so(world, tmp_path):
    call = {"role": "assistant", "tool_calls": [{"function": CALL}]}
    path = write_jsonl(
        tmp_path / "rows.jsonl", [{"messages": turns("q", "a")}, {"messages": [*turns("q"), call]}]
    )
    config = stage_config("sft", world / "actor", path, tmp_path)
    with pytest.raises(InputError, match=r"an earlier release began this run.*with a tool call"):
        prepare_supervised(config, plain_engine(config)[0], tmp_path, {"task": "sft", ROWS: "both"}, print)
