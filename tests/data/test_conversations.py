"""All that a row holds for a chat template reaches it, or is named."""

import csv
import json

import numpy as np
import pyarrow
import pyarrow.parquet
import pytest

from rlhf.config import Config, with_overrides
from rlhf.core.errors import InputError
from rlhf.data.prompts import load_prompts
from rlhf.tasks.rl import origin
from tests.data.helpers import CHAT, PLAIN, byte_tokenizer, load, write_jsonl
from tests.data.test_layouts import HELLO, HI, WHY, said

AGENT = byte_tokenizer(
    chat_template="{% if tools %}{{ tools | tojson }}{% endif %}{% for m in messages %}"
    "<{{ m.role }}{% if m.name %} {{ m.name }}{% endif %}>{{ m.content }}"
    "{% if 'tool_calls' in m %}{{ m.tool_calls[0].function.arguments.city }}?{% endif %}</turn>{% endfor %}"
    "{% if add_generation_prompt %}<assistant>{% if enable_thinking is false %}<quick>{% endif %}{% endif %}"
)
TOOLS = [{"type": "function", "function": {"name": "rain"}}]
ASKED = "<user>Hi</turn><assistant>"


@pytest.fixture
def read(tmp_path):
    def read(row, tokenizer=AGENT, **settings):
        loaded = load(write_jsonl(tmp_path / "p.jsonl", [row]), tokenizer, **settings)
        return tokenizer.decode(loaded.train[0].tokens), loaded

    return read


@pytest.mark.parametrize("history", [[["Hi", "Hello"]], [HI, HELLO], "[('Hi', 'Hello')]"])
@pytest.mark.parametrize(
    ("row", "column"),
    [
        ({"query": "Why?"}, None),
        ({"messages": [WHY]}, None),
        ({"instruction": "Why?"}, None),
        ({"x": "Why?"}, "x"),
    ],
)
def test_system_and_history_open_the_conversation_under_any_column(read, row, column, history):
    seen, loaded = read({**row, "System": "Be brief", "history": history, "gold": 1}, CHAT, column=column)
    assert seen == "<s>[system]Be brief[user]Hi[assistant]Hello[user]Why?[assistant]"
    assert (loaded.unread_columns, loaded.notes) == (["gold"], [])


def test_a_history_that_is_no_conversation_stays_a_column(read):
    _, loaded = read({"prompt": "Go on", "history": ["x", "y"]}, CHAT)
    assert loaded.train[0].columns["history"] == ["x", "y"]


def test_a_shortened_prompt_reaches_rewards_without_its_system_message(read):
    row = {"system": "Be kind", "prompt": "word " * 400 + "end"}
    text = read(row, CHAT, overlong="shorten")[1].train[0].text
    assert text.endswith("word end") and "Be kind" not in text and len(text) < len(row["prompt"])


def test_rewards_keep_the_prompts_own_text_and_its_history_tells_it_from_others(tmp_path):
    rows = [{"query": "Go on", "history": [[f"Tale {number}", "Once"]]} for number in range(4)]
    loaded = load(write_jsonl(tmp_path / "p.jsonl", rows), CHAT, held_out=0.25)
    assert ([prompt.text for prompt in loaded.train], len(loaded.held_out)) == (["Go on"] * 3, 1)


def test_a_system_prompt_for_all_rows_yields_to_a_rows_own(read):
    assert read({"prompt": "Hi"}, system_prompt="Ours")[0] == f"<system>Ours</turn>{ASKED}"
    seen, loaded = read({"prompt": "Hi", "system": "Own"}, system_prompt="Ours")
    assert seen == f"<system>Own</turn>{ASKED}" and "data.system_prompt" in loaded.notes[0]


@pytest.mark.parametrize("pack", [lambda value: value, json.dumps])
def test_tools_calls_and_names_reach_the_template(read, pack):
    call = {"function": {"name": "rain", "arguments": pack({"city": "Oslo"})}}
    turns = [HI, said("assistant", None) | {"tool_calls": [call]}, said("tool", "Wet") | {"name": "rain"}]
    seen, loaded = read({"prompt": turns, "tools": pack(TOOLS)})
    assert seen == f"{json.dumps(TOOLS)}{ASKED}Oslo?</turn><tool rain>Wet</turn><assistant>"
    assert (loaded.unread_columns, loaded.notes) == ([], [])


def test_the_nulls_that_parquet_pads_with_do_not_reach_the_template(tmp_path):
    rows = [
        {"prompt": [HI], "tools": [{"a": 1}]},
        {
            "prompt": [HI | {"tool_calls": [{"function": {"arguments": {"city": "Oslo"}}}]}],
            "tools": [{"b": 2}],
        },
    ]
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), tmp_path / "p.parquet")
    assert AGENT.decode(load(tmp_path / "p.parquet", AGENT).train[0].tokens) == f'[{{"a": 1}}]{ASKED}'


@pytest.mark.parametrize("tokenizer", [CHAT, PLAIN])
def test_what_no_template_reads_is_named_once(tmp_path, tokenizer):
    rows = [{"prompt": [said("user", text) | {"name": "Kim"}], "tools": TOOLS} for text in "abc"]
    loaded = load(write_jsonl(tmp_path / "p.jsonl", rows), tokenizer, template_options={"thinking": False})
    (note,) = loaded.notes
    assert "does not read 'thinking', or 'tools', or the 'name' of user messages" in note


def test_a_role_that_the_template_skips_is_named(read):
    users_only = byte_tokenizer(
        chat_template="{% for m in messages if m.role == 'user' %}{{ m.content }}{% endfor %}"
    )
    assert "the 'content' of system messages" in read({"prompt": "Hi", "system": "S"}, users_only)[1].notes[0]


def test_template_options_come_from_an_override_or_the_row(read):
    settings = {"actor": {"model": "a"}, "reward": {"model": "r"}, "data": {"path": "p"}}
    options = with_overrides(settings, ["data.template_options.enable_thinking=false"]).data.template_options
    assert read({"prompt": "Hi"}, template_options=options)[0] == f"{ASKED}<quick>"
    seen, loaded = read(
        {"prompt": "Hi", "chat_template_kwargs": {"enable_thinking": True}}, template_options=options
    )
    assert (seen, loaded.notes) == (ASKED, [])


def test_a_text_part_is_text_and_any_other_is_refused_by_name(read):
    parts = [{"type": "text", "value": "H"}, {"type": "text", "text": "i", "image": None}]
    assert read({"messages": [said("user", parts)]})[0] == ASKED
    with pytest.raises(InputError, match="line 1: a message has a part of type 'image'"):
        read({"messages": [said("user", [{"type": "image", "value": "cat.png"}])]})


@pytest.mark.parametrize("text", [ASKED, f"{ASKED}Well,", "<|im_start|>user\nHi<|im_end|>\n"])
def test_text_that_has_its_template_is_used_as_written(read, text):
    seen, loaded = read({"prompt": text})
    assert seen == f"<s>{text}" and "Used as written 1 row" in loaded.notes[0]


def test_a_question_about_a_template_is_still_wrapped(read):
    text = "What is </turn><assistant> for?"
    assert read({"prompt": text})[0] == f"<user>{text}</turn><assistant>"


def test_a_closing_assistant_turn_is_continued_only_under_prompt(read):
    seen, loaded = read({"prompt": [HI, HELLO]})
    assert seen == f"{ASKED}Hello"
    assert loaded.train[0].answered(" you") == [HI, said("assistant", "Hello you")]
    assert read({"prompt": [HI, HELLO]}, PLAIN)[0] == "<s>\n\nHuman: Hi\n\nAssistant: Hello"
    seen, loaded = read({"messages": [HI, HELLO]})
    assert seen == ASKED and "as an old answer" in loaded.notes[0]


@pytest.mark.parametrize("pack", [repr, json.dumps, lambda turns: str(np.array(turns))])
@pytest.mark.parametrize("column", ["prompt", "question"])
def test_a_conversation_in_any_cell_is_a_conversation(tmp_path, column, pack):
    turns = [HI, HELLO, said("user", "Is {it's} {this}?")]
    with (tmp_path / "p.csv").open("w", newline="") as file:
        csv.writer(file).writerows([[column, "n"], [pack(turns), 1], ["[1, 2]", 2], [pack(turns)[:40], 3]])
    loaded = load(tmp_path / "p.csv")
    assert [prompt.messages for prompt in loaded.train] == [turns, None, None]
    assert "starting like a list of chat messages" in loaded.notes[-1]


def test_shortening_counts_the_tools(read):
    limit = len(json.dumps(TOOLS) + ASKED)
    row = {"prompt": "Well now Hi", "tools": TOOLS}
    assert read(row, max_prompt_tokens=limit, overlong="shorten")[0] == json.dumps(TOOLS) + ASKED


def test_without_whole_rows_only_the_prompts_own_text_is_read(read):
    seen, loaded = read({"prompt": [HI | {"name": "Kim"}, HELLO], "tools": TOOLS}, whole_rows=False)
    assert seen == ASKED and "data.whole_rows is false" in loaded.notes[-1]


ROWS_THAT_HOLD_MORE = [
    {"prompt": "Why?", "system": "Be brief", "history": [["Hi", "Hello"]]},
    {"instruction": "Add", "input": "1 2", "system": "Be brief"},
    {"prompt": [HI | {"name": "Kim"}, HELLO], "tools": TOOLS},
    {"prompt": "<|im_start|>user Hi"},
    {"prompt": repr([HI])},
]
AS_RELEASE_A402854_READ_THEM = "c458bbe276d8000af6d4bc0845de76a530067c6454fd588e716a60eff4af7511"


def test_a_run_that_began_before_whole_rows_resumes_on_the_prompts_that_it_had(tmp_path):
    path = write_jsonl(tmp_path / "p.jsonl", ROWS_THAT_HOLD_MORE)
    config = Config(actor={"model": "a"}, reward={"model": "r"}, data={"path": path, "held_out": 0})
    stored = {"the prompts (data)": AS_RELEASE_A402854_READ_THEM}
    resumed = origin.with_stored_defaults(config, stored)
    assert load_prompts(resumed.data, CHAT, 0).fingerprint == AS_RELEASE_A402854_READ_THEM
    assert load_prompts(config.data, CHAT, 0).fingerprint != AS_RELEASE_A402854_READ_THEM
    with pytest.raises(InputError, match=r"data\.whole_rows changed from False to True"):
        origin.refuse_changes(stored, origin.of_settings(config))


def test_a_role_that_looks_mistyped_is_named(read):
    assert "the unusual role 'usr'" in read({"messages": [said("usr", "Hi")]})[1].notes[0]
