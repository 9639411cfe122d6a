import gc
import os
import signal

import pytest
import torch
from filelock import FileLock
from transformers import AutoTokenizer

from rlhf.rollout.content import Vocabulary
from rlhf.toy.world import build_world

torch.set_num_threads(1)
signal.signal(signal.SIGHUP, signal.SIG_DFL)  # under nohup, the runs that tests hang up on would not notice


def pytest_collection_finish():
    gc.freeze()  # every run ends with a collection, which need not walk through the libraries


@pytest.fixture(scope="session")
def world(tmp_path_factory):
    """The demo's fine-tuned actor, reward model and prompts, built once for all workers."""
    base = tmp_path_factory.getbasetemp()
    folder = (base.parent if "PYTEST_XDIST_WORKER" in os.environ else base) / "world"
    with FileLock(f"{folder}.lock"):
        if not (folder / "prompts.jsonl").exists():
            build_world(folder)
    return folder


@pytest.fixture(scope="session")
def vocabulary(world):
    tokenizer = AutoTokenizer.from_pretrained(world / "actor")
    return Vocabulary(tokenizer, len(tokenizer), {2}, [], torch.device("cpu"))
