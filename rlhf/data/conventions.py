"""Rows in other trainers' layouts, rewritten in the usual ones: calls, wrapped prompts and pairs."""

from collections.abc import Iterable, Iterator
from itertools import chain, count, islice
from typing import Any

from rlhf.config.data import DataConfig
from rlhf.config.pipeline import Stage
from rlhf.core.errors import InputError
from rlhf.data import cells
from rlhf.data.columns import ANSWER_NAMES, CLEAR_NAMES, PROMPT_NAMES, ROWS_TO_RECOGNISE, listing, plain_name
from rlhf.data.rows import Row
from rlhf.data.turns import MIXED, WEIGHT_NAMES, weight_of

Values = dict[str, Any]

_CALL_ROLES = ("function_call", "tool_call")
_RESULT_ROLES = ("observation", "function", "function_response", "tool_response")
_REASONING_PARTS = ("reasoning", "thinking", "reasoning_text")
_PAIRS = [
    ("chosen", "rejected"),
    ("preferred_output", "non_preferred_output"),
    ("chosen_response", "rejected_response"),
    ("response", "rejected_response"),
]
_CONVERSATION_PAIRS = [("messages", "rejected_response"), ("messages", "rejected_messages")]
"""Only a reward model needs these as pairs. To the other stages they are conversations."""


def in_usual_layout(
    rows: Iterable[Row], column: str | None, config: DataConfig, stage: Stage, evaluates: bool
) -> Iterator[Row]:
    rows = iter(rows)
    head = list(islice(rows, ROWS_TO_RECOGNISE))
    pair = _pair_columns(head, config, stage, evaluates) if head else {}
    named = map(plain_name, filter(None, (column, config.answer_column)))
    with_turns = {*PROMPT_NAMES, *named, "rejected", "completion", "history"}
    if stage != "rl":  # whose rewards get these columns as they are written
        with_turns.update(ANSWER_NAMES)
    for place, values in chain(head, rows):
        if pair:
            values = _as_pair(values, pair)
        if config.conventions:
            values = {
                key: _with_usual_calls(_with_reasoning_apart(value))
                if plain_name(key) in with_turns
                else value
                for key, value in _with_tools(_unwrapped(values)).items()
            }
        yield Row(place, values)


def _pair_columns(head: list[Row], config: DataConfig, stage: Stage, evaluates: bool) -> dict[str, str]:
    """For each column that holds a side of a pair under another name, that side."""
    found = {plain_name(key): key for row in head for key in row.values}
    named = {"chosen": config.chosen_column, "rejected": config.rejected_column}
    for side, name in named.items():
        if name and plain_name(name) not in found:
            if stage == "rl" and evaluates:  # held-out prompts need no answers
                return {}
            raise InputError(
                f"{head[0].place}: no column '{name}'. The columns are {listing(found.values())}. "
                f"Set data.{side}_column to one."
            )
    if any(named.values()):
        return {plain_name(name): side for side, name in named.items() if name}
    has_answers = config.answer_column or not found.keys().isdisjoint(ANSWER_NAMES)
    if not config.conventions or (stage == "rl" and not config.shares) or (stage != "reward" and has_answers):
        return {}
    known = _PAIRS + _CONVERSATION_PAIRS * (stage == "reward")
    pair = next((pair for pair in known if found.keys() >= set(pair)), _PAIRS[0])
    return {} if pair == _PAIRS[0] else dict(zip(pair, _PAIRS[0], strict=True))


def _as_pair(values: Values, sides: dict[str, str]) -> Values:
    own = {sides[plain_name(key)]: value for key, value in values.items() if plain_name(key) in sides}
    others = {key: v for key, v in values.items() if plain_name(key) not in (*sides, *sides.values())}
    if sides.get("messages") == "chosen" and isinstance(turns := cells.unpacked(own.get("chosen")), list):
        # The rejected answer takes the place of the conversation's last.
        rejected = own.get("rejected")
        if isinstance(rejected, str) and not cells.looks_like_conversation(rejected):
            own["rejected"] = [*turns[:-1], {"role": "assistant", "content": rejected}]
    return others | own


def _unwrapped(values: Values) -> Values:
    """OpenAI's pairs hold the conversation and its tools in a mapping under `input`."""
    inner = cells.unpacked(values.get("input"))
    if not isinstance(inner, dict) or "messages" not in inner or not values.keys().isdisjoint(CLEAR_NAMES):
        return values
    return {key: v for key, v in inner.items() if key != "messages"} | values | {"input": inner["messages"]}


def _with_tools(values: Values) -> Values:
    """OpenAI's older format lists bare `functions`, and ShareGPT's has such under `tools`."""
    is_older = "messages" in values and cells.is_empty(values.get("tools"))
    name = "functions" if is_older else "tools" if "conversations" in values else ""
    functions = cells.as_tools(values[name]) if name and name in values else None
    if not functions or not all("name" in function for function in functions):
        return values
    tools = [{"type": "function", "function": function} for function in functions]
    return {key: value for key, value in values.items() if key != name} | {"tools": tools}


def _with_reasoning_apart(value: Any) -> Any:
    """A content's parts are joined into one text, which would make reasoning a part of the answer."""
    held = cells.unpacked(value) if cells.looks_like_conversation(value) else value
    if isinstance(held, list):
        turns = list(map(_with_reasoning_apart, held))
        return value if turns == held else turns
    turn = cells.lower_keys(held)
    parts = _content(turn)
    if _role(turn) != "assistant" or not isinstance(parts, list) or not any(map(_reasoning_in, parts)):
        return value
    thoughts = filter(None, [turn.get("reasoning_content"), *map(_reasoning_in, parts)])
    answer = [part for part in parts if not _reasoning_in(part)]
    reasoning = "\n\n".join(dict.fromkeys(map(str, thoughts)))
    return turn | {"content": answer, "value": None, "reasoning_content": reasoning}


def _reasoning_in(part: Any) -> str:
    if not isinstance(part, dict) or part.get("type") not in _REASONING_PARTS:
        return ""
    texts = (part.get(key) for key in ("text", "value", part["type"]))
    return next((text for text in texts if isinstance(text, str)), "")


def _with_usual_calls(value: Any) -> Any:
    """A chat template knows an assistant's `tool_calls` and the role `tool`, and passes over other forms."""
    turns = cells.unpacked(value) if cells.looks_like_conversation(value) else value
    if not isinstance(turns, list) or not any(map(_is_unusual, turns)):
        return value
    usual: list[Any] = []
    ids, unanswered = (f"call{number:05}" for number in count(1)), list[str]()  # Mistral wants 9 characters
    for given in turns:
        if not _is_unusual(given):
            usual.append(given)
            continue
        turn = cells.lower_keys(given)
        role, content = _role(turn), _content(turn)
        others = {key: v for key, v in turn.items() if key not in (*cells.MESSAGE_KEYS, "function_call")}
        if role in _RESULT_ROLES:
            answered = {"tool_call_id": unanswered.pop(0)} if unanswered else {}
            usual.append({"role": "tool", "content": content} | answered | others)
            continue
        turn_of_calls = role in _CALL_ROLES
        calls = _calls(content if turn_of_calls else turn.get("function_call"))
        message = {"role": "assistant" if turn_of_calls else role, "content": content} | others
        if calls:
            message["content"] = "" if turn_of_calls else content
            if turn_of_calls and usual and cells.role_of(usual[-1]) == "assistant":  # one turn, in parts
                message = _joined(cells.lower_keys(usual.pop()), others)
            new = [{"id": next(ids), "type": "function", "function": call} for call in calls]
            message["tool_calls"] = [*(message.get("tool_calls") or []), *new]
            unanswered = [call.get("id") for call in message["tool_calls"]]
        elif not cells.is_empty(turn.get("function_call")):
            message["tool_calls"] = [turn["function_call"]]  # malformed, and refused as such
        usual.append(message)
    return usual


def _joined(turn: Values, fields: Values) -> Values:
    """A turn is learned whole or not at all, so neither part's weight may stand for the other's."""
    joined = turn | fields
    if weight_of(turn) == weight_of(fields):
        return joined
    return joined | {name: MIXED for name in WEIGHT_NAMES if name in joined}


def _is_unusual(given: Any) -> bool:
    turn = cells.lower_keys(given)
    has_call = not cells.is_empty(turn.get("function_call"))
    return has_call or _role(turn) in (*_CALL_ROLES, *_RESULT_ROLES) or turn.get("content") == 0


def _role(turn: Values) -> str:
    return cells.role_of(turn) or ""


def _content(turn: Values) -> Any:
    content = turn.get("value") if turn.get("content") is None else turn["content"]
    return str(content) if isinstance(content, int | float) and content == content else content


def _calls(value: Any) -> list[Values]:
    """Empty for text that is a call in some format of its own, which is learned as it is."""
    value = cells.unpacked(value)
    calls = value if isinstance(value, list) else [value]
    return calls if all(isinstance(call, dict) and "name" in call for call in calls) else []
