import pytest

from rlhf.config import with_overrides
from rlhf.engine.start import plain_engine
from rlhf.tasks.supervised.fine_tuning import FineTuning
from rlhf.tasks.supervised.preferences import Preferences
from tests.data.helpers import PLAIN, write_jsonl
from tests.stages.helpers import write_pairs


@pytest.fixture(scope="session")
def pairs(tmp_path_factory):
    return write_pairs(tmp_path_factory.mktemp("pairs") / "pairs.jsonl")


@pytest.fixture
def read(world, tmp_path):
    """A task with its rows, and no weights."""

    def task_for(rows, *overrides, task="sft", tokenizer=PLAIN):
        path = write_jsonl(tmp_path / "rows.jsonl", rows) if isinstance(rows, list) else rows
        data = {"path": str(path), "held_out": 0, "max_tokens": 200}
        settings = {"task": task, "actor": {"model": str(world / "actor")}, "data": data}
        config = with_overrides(settings, overrides)
        return (FineTuning if task == "sft" else Preferences)(
            config, tokenizer, plain_engine(config)[0], print
        )

    return task_for
