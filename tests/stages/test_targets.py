"""Whatever a template does with a turn, what is learned holds its parts once, or the row is refused."""

import pytest

from rlhf.core.errors import InputError
from tests.data.helpers import PLAIN, byte_tokenizer
from tests.stages.helpers import shown
from tests.stages.test_answers import turns

CALLS = "{% for c in m.tool_calls %}{{ c.function.name }}{{ c.function.arguments | tojson }}{% endfor %}"
STRIPPED = "{{ m.content.split('</think>')[-1] }}</s>"
INLINE = turns("q", "<think>\nWhy\n</think>\n\nSo")
IN_FIELD = [INLINE[0], INLINE[1] | {"content": "So", "reasoning_content": "Why"}]
IN_PARTS = turns("q", [{"type": "reasoning", "text": "Why"}, {"type": "text", "text": "So"}])
CALL = {"function": {"name": "rain", "arguments": '{"city": "Oslo"}'}}
CALLED = [*turns("q"), {"role": "assistant", "content": None, "tool_calls": [CALL]}]
ANSWERED = [*CALLED, {"role": "tool", "content": "Wet"}, *turns("So", first="assistant")]


def calling(*functions):
    return [CALLED[0], CALLED[1] | {"tool_calls": [{"function": function} for function in functions]}]


def writing(answer, cue="", others="{{ m.content }}", tokens=()):
    """A tokenizer whose template writes an assistant's turn in this way, and its prompt with this cue."""
    tokenizer = byte_tokenizer(
        chat_template="{% for m in messages %}[{{ m.role }}]{% if m.role == 'assistant' %}"
        f"{answer}{{% else %}}{others}{{% endif %}}{{% endfor %}}"
        f"{{% if add_generation_prompt %}}[assistant]{cue}{{% endif %}}"
    )
    tokenizer.add_tokens(list(tokens), special_tokens=True)
    return tokenizer


@pytest.fixture
def learned(read):
    return lambda messages, tokenizer: shown(read([{"messages": messages}], tokenizer=tokenizer))[0]


@pytest.mark.parametrize("messages", [INLINE, IN_FIELD, IN_PARTS])
@pytest.mark.parametrize(
    ("answer", "cue", "expected"),
    [
        (STRIPPED, "", "⟦<think>\nWhy\n</think>\n\nSo</s>⟧"),
        (STRIPPED, "<think>\n", "<think>\n⟦Why\n</think>\n\nSo</s>⟧"),
        ("</think>" + STRIPPED, "<think>", "<think>⟦Why\n</think>\n\nSo</s>⟧"),
        ("<think>{{ m.thinking }}</think>{{ m.content }}</s>", "<think>", "<think>⟦Why</think>So</s>⟧"),
    ],
)
def test_reasoning_is_learned_once(learned, messages, answer, cue, expected):
    assert learned(messages, writing(answer, cue)) == f"[user]q[assistant]{expected}"


def test_tags_that_the_template_does_not_know_stay_as_they_are_written(learned):
    own_place = writing("{% if m.thinking %}({{ m.thinking }}){% endif %}{{ m.content }}</s>")
    assert learned(turns("q", "<think>Why</think>So"), own_place).endswith("⟦<think>Why</think>So</s>⟧")
    assert learned(IN_FIELD, own_place).endswith("⟦(Why)So</s>⟧")
    assert learned(IN_FIELD, PLAIN).endswith("⟦ <think>\nWhy\n</think>\n\nSo</s>⟧")


def test_a_closing_tag_ends_only_reasoning_that_was_opened(learned):
    bare = turns("q", "Why\n</think>\n\nSo")
    assert learned(bare, writing(STRIPPED, "<think>\n")).endswith("<think>\n⟦Why\n</think>\n\nSo</s>⟧")
    assert learned(bare, writing(STRIPPED)).endswith("[assistant]⟦Why\n</think>\n\nSo</s>⟧")


def test_false_is_no_reasoning(learned):
    question, answer = turns("q", "So")
    assert learned([question, answer | {"thinking": False}], writing(STRIPPED)).endswith("⟦So</s>⟧")


def test_reasoning_that_the_prompt_opens_is_closed(learned):
    assert learned(turns("q", "So"), writing(STRIPPED, "<think>\n")).endswith(
        "<think>\n⟦\n</think>\n\nSo</s>⟧"
    )


@pytest.mark.parametrize(
    ("tokenizer", "ends"),
    [
        (writing("{{ m.content }}" + CALLS + "</s>"), ("</s>", "</s>")),
        (
            writing(
                "{{ m.content }}" + CALLS + "{{ '<call>' if m.tool_calls else '</s>' }}", tokens=["<call>"]
            ),
            ("<call>", "</s>"),
        ),
        (writing("{{ m.content }}" + CALLS, tokens=["[tool]", "[user]"]), ("[tool]", "[user]")),
        (writing("{{ m.content }}" + CALLS + "<part></s>", tokens=["<part>"]), ("<part></s>",) * 2),
    ],
)
def test_a_turn_ends_with_the_token_that_the_template_puts_there(read, tokenizer, ends):
    task = read([{"messages": ANSWERED}], tokenizer=tokenizer)
    targets = [target for target in task.example(task.data.train[0]).targets if target >= 0]
    assert tokenizer.decode(targets) == 'rain{{"city": "Oslo"}}{}So{}'.format(*ends)


@pytest.mark.parametrize(
    ("messages", "tokenizer", "cause"),
    [
        (CALLED, writing("{{ m.content }}</s>"), "a tool call that the chat template does not write"),
        (ANSWERED, writing("{{ m.content }}</s>"), "a tool call that the chat template does not write"),
        (CALLED, PLAIN, "a tool call and no chat template"),
        (
            [CALLED[0], CALLED[1] | {"tool_calls": [CALL, CALL]}],
            writing(CALLS.replace("m.tool_calls", "(m.tool_calls or [])[:1]") + "</s>"),
            "a tool call that the chat template does not write",
        ),
        (
            ANSWERED,
            writing("{{ m.content }}" + CALLS + "</s>", others="{{ m.content if m.role == 'user' }}"),
            "a tool's result that the chat template does not write",
        ),
        (
            calling({"name": "add", "arguments": {"a": 2}}, {"name": "comment", "arguments": {"a": 3}}),
            writing("commentary" + CALLS.replace("m.tool_calls", "(m.tool_calls or [])[:1]") + "</s>"),
            "a tool call that the chat template does not write",
        ),
        (calling({"name": "f", "parameters": {"a": 2}}), writing(CALLS), "'parameters' and no 'arguments'"),
        (calling({"name": "f", "arguments": '{"a": 2'}), writing(CALLS), "arguments are no JSON object"),
        (turns("q", "<think>\nWhy"), writing(STRIPPED, "<think>\n"), "a <think> that is not closed"),
        (turns("q", "<think>\n\n</think>\n\n"), writing(STRIPPED), "an empty answer"),
        ([INLINE[0], IN_FIELD[1] | {"reasoning": ["Why"]}], writing(STRIPPED), "'reasoning' is not text"),
        (turns("q", "So"), writing("</s>"), "whose answer the chat template does not write once"),
        (turns("q", "So"), writing("{{ m.content * 2 }}</s>"), "whose answer the chat template does not"),
        (INLINE, writing(STRIPPED, "{{ '</think>' if not enable_thinking }}"), "enable_thinking=true"),
        ([INLINE[0], INLINE[1] | {"content": "", "name": "Kim"}], writing(STRIPPED), "an empty answer"),
    ],
)
def test_a_row_that_the_template_cannot_write_is_refused_with_the_cause(learned, messages, tokenizer, cause):
    with pytest.raises(InputError, match=f"Left out 1 row .*{cause}"):
        learned(messages, tokenizer)
