import random

import pytest

from rlhf.toy import dialogues
from tests.data.helpers import write_jsonl


@pytest.fixture(scope="session")
def pairs(tmp_path_factory):
    """Two of the toy world's answers to each of its prompts. The one with the friendly opening is chosen."""
    chance, rows = random.Random(0), []
    for prompt in dialogues.prompts():
        bodies = []
        while len(bodies) < 2:
            bodies += dialogues.dialogue(chance).answer.removesuffix(dialogues.MARKER).split(". ")[1:2]
        chosen, rejected = (body.removesuffix(".") for body in bodies)
        rows.append(
            {"prompt": prompt, "chosen": f" Gladly. {chosen}.", "rejected": f" How dull. {rejected}."}
        )
    return write_jsonl(tmp_path_factory.mktemp("pairs") / "pairs.jsonl", rows)
