"""Leaves out the rows that a column marks as not to be learned."""

from collections import Counter, defaultdict, deque
from collections.abc import Iterator
from itertools import islice

from rlhf.config.pipeline import Stage
from rlhf.core.errors import InputError
from rlhf.data.answers import ANSWERS
from rlhf.data.cells import as_number
from rlhf.data.columns import ROWS_TO_RECOGNISE, plain_name
from rlhf.data.layouts import Request, is_blank
from rlhf.data.prompt import plain_text
from rlhf.data.rows import Notes
from rlhf.data.turns import WEIGHT_NAMES

_LABEL_NAMES = ("label", "kto_tag")
_LABELS: dict[float, bool] = {-1: False, 0: False, 1: True}
_MISSING = ("n/a", "#n/a", "na", "<na>", "nan", "null", "none", "-", "?")
_OTHERWISE = "if it means something else, set data.conventions=false"


def without_marked(requests: Iterator[Request], stage: Stage, notes: Notes) -> Iterator[Request]:
    """A column whose values are of another kind, such as classes, stays unread and is named as such."""
    is_mark, has_left_out, ahead = dict[str, bool](), set[str](), deque[Request]()
    while request := ahead.popleft() if ahead else next(requests, None):
        names = [name for name in request.unused if _may_mark(name, request, stage)]
        for name in names:
            if name not in is_mark:
                ahead.extend(islice(requests, ROWS_TO_RECOGNISE - 1 - len(ahead)))
                is_mark[name] = _is_mark(name, [each for each in (request, *ahead) if name in each.unused])
            if is_mark[name] and _is_other_class(name, request):
                if name in has_left_out:
                    raise InputError(
                        f"{request.place}: '{name}' is {request.columns[name]}, but in earlier rows it was "
                        f"read as a mark of good and bad answers. Correct the row; or, {_OTHERWISE}."
                    )
                is_mark[name] = False
        wanted = {name: _is_wanted(name, request) for name in names if is_mark[name]}
        if against := next((name for name, is_wanted in wanted.items() if not is_wanted), None):
            why = f"that '{against}' marks as bad or not to be learned"
            if wanted[against] is None:
                why = f"whose '{against}' cannot be read as 0 or 1, or as false or true"
            notes.count(f"Left out {{rows}} {why}; {_OTHERWISE}", request.place)
            has_left_out.add(against)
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


def _is_mark(name: str, requests: list[Request]) -> bool:
    """By the majority, so that one odd cell does not turn off the marks of all other rows."""
    readable = [each for each in requests if _is_wanted(name, each) is not None]
    if 2 * len(readable) <= len(requests):
        return False
    if plain_name(name) != "label":
        return True
    # A word that recurs, such as "maybe" beside "yes" and "no", is a class too.
    odd = Counter(
        str(each.columns[name]).strip().lower() for each in requests if _is_wanted(name, each) is None
    )
    has_other_class = any(count > 1 and word not in _MISSING for word, count in odd.items())
    has_other_class |= any(_is_other_class(name, each) for each in requests)
    return not has_other_class and not _tells_the_answer(name, readable)


def _is_other_class(name: str, request: Request) -> bool:
    return plain_name(name) == "label" and as_number(request.columns[name]) not in (None, *_LABELS)


def _tells_the_answer(name: str, requests: list[Request]) -> bool:
    """Most rows of each label have one answer. That takes more than a row a label to see."""
    answers = defaultdict[float | None, Counter[str]](Counter)
    for each in requests:
        answers[as_number(each.columns[name])][plain_text(each.columns[ANSWERS].sides[0])] += 1
    is_told = all(2 * max(counts.values()) > counts.total() for counts in answers.values())
    return is_told and len(requests) >= 2 * len(answers)


def _is_wanted(name: str, request: Request) -> bool | None:
    if (number := as_number(request.columns[name])) is None:
        return None
    return _LABELS.get(number) if plain_name(name) in _LABEL_NAMES else number > 0
