"""Leaves out the rows that a column marks as not to be learned."""

from collections.abc import Iterator
from itertools import chain, islice

from rlhf.config.pipeline import Stage
from rlhf.data.answers import ANSWERS
from rlhf.data.cells import as_number
from rlhf.data.columns import ROWS_TO_RECOGNISE, plain_name
from rlhf.data.layouts import Request, is_blank
from rlhf.data.rows import Notes
from rlhf.data.turns import WEIGHT_NAMES

_LABEL_NAMES = ("label", "kto_tag")
_LABELS: dict[float, bool] = {-1: False, 0: False, 1: True}


def without_marked(requests: Iterator[Request], stage: Stage, notes: Notes) -> Iterator[Request]:
    """A column whose values are of another kind, such as three classes, stays unread and is named as such."""
    head = list(islice(requests, ROWS_TO_RECOGNISE))
    marks = {name for request in head for name in request.unused if _may_mark(name, request, stage)}
    for request in head:
        marks -= {name for name in marks.intersection(request.unused) if _is_wanted(name, request) is None}
    for request in chain(head, requests):
        wanted = {name: _is_wanted(name, request) for name in request.unused if name in marks}
        if name := next((name for name, is_wanted in wanted.items() if is_wanted is False), None):
            event = f"Left out {{rows}} that '{name}' marks as bad or not to be learned"
            notes.count(f"{event}; if it means something else, set data.conventions=false", request.place)
            continue
        # Any other weight than 1 is not applied, so its column counts as unread.
        obeyed = [name for name in wanted if as_number(request.columns[name]) == 1]
        yield request._replace(unused=[name for name in request.unused if name not in obeyed])


def _may_mark(name: str, request: Request, stage: Stage) -> bool:
    """The label of a plain text is its class, and that of a pair is no verdict on one answer."""
    if plain_name(name) not in _LABEL_NAMES:
        return plain_name(name) in WEIGHT_NAMES
    is_plain_text = is_blank(request.asked) and isinstance(request.columns[ANSWERS].sides[0], str)
    return stage == "sft" and not is_plain_text and "rejected" not in map(plain_name, request.columns)


def _is_wanted(name: str, request: Request) -> bool | None:
    if (number := as_number(request.columns[name])) is None:
        return None
    return _LABELS.get(number) if plain_name(name) in _LABEL_NAMES else number != 0
