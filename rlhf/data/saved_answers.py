"""A file of a model's answers, in any format and layout that data to fine-tune on may have."""

from collections import defaultdict
from collections.abc import Callable, Iterator

from rlhf.config.data import DataConfig, SourceConfig
from rlhf.core.errors import InputError
from rlhf.data.answers import ANSWERS, answered_requests
from rlhf.data.columns import PROMPT_NAMES
from rlhf.data.other_files import refuse_other_file
from rlhf.data.prompt import plain_text
from rlhf.data.rows import Notes, Row
from rlhf.data.sources import Source

_OUR_MODELS = ("reference", "actor")
"""`rlhf eval --save` puts the answers of both into one file."""


def read_saved_answers(
    path: str, model: str, config: DataConfig, note: Callable[[str], None]
) -> dict[str, list[str]]:
    """By prompt. `model` is the one of our two whose answers are wanted, where a file has both."""
    source, notes = Source(SourceConfig(path=path, encoding=config.encoding, split=config.split)), Notes()
    for file in source.files:
        refuse_other_file(file)
    rows = _of_model(list(source.rows(PROMPT_NAMES, notes)), model)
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


def _of_model(rows: list[Row], model: str) -> Iterator[Row]:
    has_both = all(any(row.values.get("model") == name for row in rows) for name in _OUR_MODELS)
    return (row for row in rows if not has_both or row.values.get("model") == model)
