"""A file of a model's answers, in any format and layout that data to fine-tune on may have."""

from collections import defaultdict
from collections.abc import Callable, Iterator

from rlhf.config.data import DataConfig, SourceConfig
from rlhf.core.errors import InputError
from rlhf.data.answers import ANSWERS, answered_requests
from rlhf.data.columns import PROMPT_NAMES, plain_name
from rlhf.data.other_files import refuse_other_file
from rlhf.data.prompt import plain_text
from rlhf.data.rows import Notes, Row
from rlhf.data.sources import Source

_OUR_MODELS = ("reference", "actor")
"""`rlhf eval --save` puts the answers of both into one file."""
_ANSWER_NAMES = ("prediction", "generation", "completion", "response", "output", "answer")
"""In order of precedence: beside any of the others, `answer` is the expected one."""


def read_saved_answers(
    path: str, model: str, config: DataConfig, note: Callable[[str], None]
) -> dict[str, list[str]]:
    """By prompt. `model` is the one of our two whose answers are wanted, where a file has both."""
    source, notes = Source(SourceConfig(path=path, encoding=config.encoding, split=config.split)), Notes()
    for file in source.files:
        refuse_other_file(file)
    rows = _of_model(list(source.rows(PROMPT_NAMES, notes)), model, notes)
    columns = dict.fromkeys(plain_name(name) for row in rows for name in row.values)
    named = [plain_name(config.answer_column)] if config.answer_column else _ANSWER_NAMES
    if found := [name for name in named if name in columns]:
        if len(found) > 1:
            notes.add(
                f"Read the answers of {path} from '{found[0]}', not '{found[1]}'; data.answer_column chooses."
            )
        config = config.model_copy(update={"answer_column": found[0]})
        rows = [each for row in rows for each in _one_answer_a_row(row, found[0])]
    answers = defaultdict(list)
    for request in answered_requests(rows, config.column, config, "sft", notes, evaluates=True):
        if not (prompt := plain_text(request.asked).strip().replace("\r\n", "\n")):
            notes.count("Left out {rows} with no prompt", request.place)
            continue
        answer = request.columns[ANSWERS].sides[0]
        answers[prompt].append(answer if isinstance(answer, str) else answer[-1]["content"])
    for line in notes.lines():
        note(line)
    if not answers:
        raise InputError(
            f"{path} holds no row with a prompt and an answer. {' '.join(notes.lines())}".strip()
        )
    return answers


def _of_model(rows: list[Row], model: str, notes: Notes) -> list[Row]:
    if not all(any(row.values.get("model") == name for row in rows) for name in _OUR_MODELS):
        return rows
    notes.add(f"Of the two models in {rows[0].place.rpartition(',')[0]}, read the {model}'s answers.")
    return [row for row in rows if row.values.get("model") == model]


def _one_answer_a_row(row: Row, column: str) -> Iterator[Row]:
    """A null is a model that said nothing, and a list of texts is several samples."""
    key = next((name for name in row.values if plain_name(name) == column), column)
    value = row.values.get(key)
    are_samples = isinstance(value, list) and all(isinstance(each, str | None) for each in value)
    for answer in (value or [""]) if are_samples else [value]:
        yield Row(row.place, row.values | {key: "" if answer is None or answer != answer else answer})
