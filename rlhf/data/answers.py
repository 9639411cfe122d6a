"""From a row to a prompt with its answers: a completion, a conversation, plain text or a preference pair."""

import math
import os
import re
from collections import Counter
from collections.abc import Iterable, Iterator
from itertools import chain, islice
from typing import Any, NamedTuple

from rlhf.config.data import DataConfig
from rlhf.config.pipeline import Stage
from rlhf.core.errors import InputError
from rlhf.core.words import is_unspaced, words
from rlhf.data import cells
from rlhf.data.columns import (
    ANSWER_NAMES,
    CLEAR_NAMES,
    CONVERSATION_NAMES,
    ROWS_TO_RECOGNISE,
    listing,
    plain_name,
    prompt_column,
)
from rlhf.data.layouts import Request, is_blank, read_requests, shared_prompt
from rlhf.data.prompt import ASSISTANT_CUE, Content, Message, plain_text
from rlhf.data.rows import Notes, Row
from rlhf.data.splits import stage_of

ANSWERS = "(answers)"
"""The column under which a request carries its `Answers`."""
_TAKEN = "(taken)"
"""The plain names of the columns that went into those, and the columns that they have displaced."""
_PAIR_NAMES = ("chosen", "rejected")
_SIGN_OF_PROSE = re.compile(r"\S\s+\S|[?？\uac00-\ud7af]")
_AS_TEXT = "Write the answer as text"


class Answers(NamedTuple):
    sides: list[Content]
    """The answer, or the chosen and the rejected one. Each is text, or the turns that follow the prompt."""
    is_conversation: bool
    """The row made no difference between a prompt and an answer, so its earlier answers count too."""
    margin: float | None


def answered_requests(
    rows: Iterable[Row], column: str | None, config: DataConfig, stage: Stage, notes: Notes, evaluates: bool
) -> Iterator[Request]:
    """But for RL, the prompt may be blank."""
    rows = iter(rows)
    head = list(islice(rows, ROWS_TO_RECOGNISE))
    if not head:
        return
    if stage == "rl" and evaluates and "chosen" not in map(plain_name, head[0].values):
        # No other stage shares these prompts, so they need no answers.
        yield from read_requests(chain(head, rows), column, notes, config.whole_rows)
        return
    is_in_pair = bool(column and plain_name(column) == "chosen")
    column = None if is_in_pair else column
    layout = _Columns(head, column, config, stage)
    if layout.main == "chosen" and config.conventions and not is_in_pair:
        _refuse_unread_question(head)
    parted = (row for row in (layout.parted(row, notes) for row in chain(head, rows)) if row)
    for request in read_requests(parted, column, notes, config.whole_rows, keep_blank=stage != "rl"):
        taken, dropped = request.columns.pop(_TAKEN)
        if stage == "rl":  # whose actor reads no answer
            taken = ()
            del request.columns[ANSWERS]
        unused = [name for name in request.unused if plain_name(name) not in (ANSWERS, _TAKEN, *taken)]
        yield request._replace(unused=unused + dropped)


def _refuse_unread_question(head: list[Row]) -> None:
    """Pairs with no column of prompts begin with theirs, unless it is in a column of an unknown name."""
    suspects = Counter(name for row in head for name in _questions_beside_pair(row))
    if names := [name for name, rows in suspects.items() if 2 * rows > len(head)]:
        raise InputError(
            f"{head[0].place}: these pairs have no column that is known to hold prompts, and "
            f"{' or '.join(repr(name[:40]) for name in names[:5])} would not be read. Set data.column to the "
            "column of prompts, or to 'chosen' if both answers begin with the prompt."
        )


def _questions_beside_pair(row: Row) -> Iterator[str]:
    fields = {plain_name(key): value for key, value in row.values.items()}
    chosen = _content(fields.get("chosen"), row.place, _AS_TEXT + ".")
    has_dialogue = ASSISTANT_CUE in chosen if isinstance(chosen, str) else not is_blank(_questions(chosen))
    for key, value in () if has_dialogue else row.values.items():
        if plain_name(key) in (*_PAIR_NAMES, "system"):
            continue
        held = cells.unpacked(value)
        is_conversation = isinstance(held, list) and held and all(map(cells.is_message, held))
        is_prose = isinstance(held, str) and _is_prose(held)
        if is_conversation or (is_prose and held not in chosen):
            yield key


def _is_prose(text: str) -> bool:
    """Unlike an id or a model's name."""
    return bool(_SIGN_OF_PROSE.search(text)) or any(map(is_unspaced, words(text)))


def _questions(turns: list[Message]) -> list[Message]:
    return [turn for turn in turns if turn["role"] == "user"]


def share_of(
    requests: Iterator[Request], shares: str, stage: Stage, seed: int, notes: Notes
) -> Iterator[Request]:
    for request in requests:
        named_by = request.columns[ANSWERS].sides[0] if is_blank(request.asked) else request.asked
        if stage_of(plain_text(named_by), shares, seed) == stage:
            yield request
        else:
            notes.count(f"Left to the other stages {{rows}}, by the shares {shares}", request.place)


class _Columns:
    """Where a source keeps its prompts and its answers."""

    def __init__(self, head: list[Row], column: str | None, config: DataConfig, stage: Stage) -> None:
        answer_column, self._conventions = config.answer_column, config.conventions
        found, place = dict.fromkeys(name for row in head for name in row.values), head[0].place
        self.main, self._stage = prompt_column(found, column, place), stage
        self._prompt_names = (self.main,) if column else (self.main, *CLEAR_NAMES)
        self._answer_names = (plain_name(answer_column),) if answer_column else ANSWER_NAMES
        plain = set(map(plain_name, found)) - {self.main} | ({"chosen"} & {self.main})
        if stage == "reward" and not plain >= set(_PAIR_NAMES):
            raise InputError(
                f"{place}: preference pairs need the columns 'chosen' and 'rejected'; "
                f"found {listing(found)}. For other names, set data.chosen_column and "
                "data.rejected_column."
            )
        has_answers = not plain.isdisjoint(self._answer_names)
        self._is_plain_text = not has_answers and bool(column or self.main == "text")
        has_turns = not plain.isdisjoint(CONVERSATION_NAMES) or self.main in CONVERSATION_NAMES
        if not has_answers and (answer_column or not (has_turns or self._is_plain_text)):
            wanted = f"'{answer_column}'" if answer_column else "'completion', 'chosen', 'messages' or 'text'"
            raise InputError(
                f"{place}: no column of answers. Expected {wanted}; found {listing(found)}. "
                "Set data.answer_column."
            )
        self._has_prompts = not all(
            cells.is_empty(value)
            for row in head
            for key, value in row.values.items()
            if plain_name(key) in self._prompt_names
        )

    def parted(self, row: Row, notes: Notes) -> Row | None:
        """With the prompt alone in its column. None, and a note, where an answer is missing."""
        keys = {plain_name(key): key for key in row.values}
        fields = {name: row.values[key] for name, key in keys.items()}
        own = next((name for name in self._prompt_names if name in fields and name != "chosen"), None)
        given = _content(fields[own], row.place) if own else ""
        named = self._sides(fields, own, row.place, notes)
        if len(sides := list(named.values())) < (2 if self._stage == "reward" else 1):
            notes.count("Left out {rows} with a missing answer", row.place)
            return None
        sides = [_after_context(given, side) for side in sides]
        if isinstance(first := sides[0], str):
            is_lone = self._is_plain_text or own in CONVERSATION_NAMES
            is_whole = is_blank(given) or (is_lone and first == given)
        else:
            is_whole = first == given or any(turn["role"] != "assistant" for turn in first[:1])
        prompt, sides = _shared_and_own(sides, row.place) if is_whole else (given, _without(given, sides))
        if not all(isinstance(side, str) or side for side in sides):
            notes.count("Left out {rows} with no assistant's turn after a question", row.place)
            return None
        if self._conventions and self._lacks_prompt(given, prompt, sides):
            if self._has_prompts:
                notes.count("Left out {rows} with no prompt", row.place)
                return None
            notes.count(f"Read only the answers of {{rows}}, since '{self.main}' is empty", row.place)
        elif self.main == "chosen" and self._stage != "rl" and is_blank(prompt):
            notes.count("Found no prompt in {rows}, only answers; data.column selects one", row.place)
        margin = _margin(fields.get("margin"), row.place) if self._stage == "reward" else None
        answers = Answers(sides if self._stage == "reward" else sides[:1], is_whole, margin)
        taken = [*named.keys() - {"instances"}, *["margin"] * (self._stage == "reward")]
        dropped = [keys[own]] if own and is_whole and not _is_within(given, [prompt, *sides]) else []
        values = row.values | {ANSWERS: answers, _TAKEN: (taken, dropped if own not in named else [])}
        if is_whole:
            values[keys[own] if own else "prompt"] = prompt
        return Row(row.place, values)

    def _lacks_prompt(self, given: Content, prompt: Content, sides: list[Content]) -> bool:
        """Or one of a conversation's questions. Two answers that only begin alike hold no prompt."""
        turns = [turn for part in (prompt, *sides) if not isinstance(part, str) for turn in part]
        if any(not turn["content"].strip() for turn in _questions(turns)):
            return True
        if self._is_plain_text or self.main == "chosen" or not is_blank(given):
            return False
        return ASSISTANT_CUE not in prompt if isinstance(prompt, str) else is_blank(prompt)

    def _sides(self, fields: dict[str, Any], own: str | None, place: str, notes: Notes) -> dict[str, Content]:
        present = [name for name, value in fields.items() if value is not None and value == value]
        whole = [own] if own and self._is_plain_text else []
        wanted = [*(name for name in self._answer_names if name != own), *whole, *CONVERSATION_NAMES]
        found = [name for name in wanted if name in present]
        name, rivals = next(iter(found), None), [rival for rival in found[1:] if rival != own]
        if rivals and self._stage == "sft" and name != "chosen" and self._answer_names is ANSWER_NAMES:
            fix = "data.answer_column chooses"
            notes.count(f"Took the answer of {{rows}} from '{name}', not from '{rivals[0]}'; {fix}", place)
        if name == "instances":  # Self-Instruct's
            first = listed[0] if isinstance(listed := cells.unpacked(fields[name]), list) and listed else None
            return {name: cells.as_text(first.get("output"), place)} if isinstance(first, dict) else {}
        names = _PAIR_NAMES if name == "chosen" or self._stage == "reward" else (name,)
        remedy = _AS_TEXT + ", or set data.answer_column" * (self._stage != "reward") + "."
        return {name: _content(fields[name], place, remedy) for name in names if name and name in present}


def _content(value: Any, place: str, remedy: str = cells.FOR_A_PROMPT) -> Content:
    if cells.looks_like_conversation(value):
        value = cells.unpacked(value)
    if cells.is_message(value):
        value = [value]
    if isinstance(value, list):
        return cells.as_messages(value, place)
    return cells.as_text(value, place, remedy)


def _is_within(prompt: Content, whole: list[Content]) -> bool:
    """Whether a conversation that takes a prompt's place says all that it did."""
    text = "\n".join(map(plain_text, whole))
    parts = [prompt] if isinstance(prompt, str) else [turn["content"] for turn in prompt]
    return all(part.strip() in text for part in parts)


def _after_context(prompt: Content, side: Content) -> Content:
    """A prompt may hold only what comes before the question, such as a system message."""
    if isinstance(prompt, str) or isinstance(side, str) or not (prompt and side):
        return side
    goes_on = prompt[-1]["role"] != "user" and side[0]["role"] in ("user", "tool") and side[0] not in prompt
    return prompt + side if goes_on else side


def _without(prompt: Content, sides: list[Content]) -> list[Content]:
    """Some datasets repeat the prompt at the start of both answers."""
    texts = [side for side in sides if isinstance(side, str)]
    if isinstance(prompt, str) and len(texts) == 2 and all(text.startswith(prompt) for text in texts):
        return [text.removeprefix(prompt) for text in texts]
    return [side if isinstance(side, str) else _through_last_answer(side) for side in sides]


def _shared_and_own(sides: list[Content], place: str) -> tuple[Content, list[Content]]:
    """The prompt that whole texts or conversations start with, and what each has after it."""
    if any(isinstance(side, str) != isinstance(sides[0], str) for side in sides):
        raise InputError(f"{place}: one answer is text and the other a conversation. Write both alike.")
    if not isinstance(sides[0], str):
        turns = [_through_last_answer(side) for side in sides if not isinstance(side, str)]
        prompt = shared_prompt(turns[0], turns[-1], place) or []
        return prompt, [[] if is_blank(prompt) else side[len(prompt) :] for side in turns]
    if len(sides) == 1:
        return "", sides
    prompt = shared_prompt(sides[0], sides[1], place) or _shared_words(list(map(str, sides)))
    return prompt, [side[len(prompt) :] for side in sides]


def _shared_words(texts: list[str]) -> str:
    common = os.path.commonprefix(texts)  # noqa: RUF071 (not paths)
    return found[0] if (found := re.match(r".*\S(?=\s)", common, re.DOTALL)) else ""


def _through_last_answer(turns: list[Message]) -> list[Message]:
    return turns[: max((at + 1 for at, turn in enumerate(turns) if turn["role"] == "assistant"), default=0)]


def _margin(value: Any, place: str) -> float | None:
    if cells.is_empty(value):
        return None
    try:
        if math.isfinite(margin := float(value)):
            return margin
    except (TypeError, ValueError):
        pass
    raise InputError(
        f"{place}: the margin {repr(value)[:40]} is not a number. Correct it, or leave it empty."
    )
