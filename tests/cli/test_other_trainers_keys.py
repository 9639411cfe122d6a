import pytest

import rlhf
from rlhf.config import Config, with_overrides
from rlhf.config.trl_keys import TRL_KEYS
from tests.helpers import REWARDS, configure, rows


def configured(*overrides, reward=None):
    settings = {"actor": {"model": "m"}, "reward": reward or {"model": "r"}, "data": {"path": "d"}}
    return with_overrides(settings, overrides)


@pytest.mark.parametrize(
    ("override", "said"),
    [
        ("load_in_4bit=true", "did you mean 'actor.quantize'"),
        ("actor.load_in_4bit=true", "did you mean 'actor.quantize'"),
        ("report_to=wandb", "not supported; set log.tensorboard or log.wandb_project"),
        ("push_to_hub=true", "not supported; `rlhf export`"),
        ("use_liger_kernel=true", "not supported; the keys here are task, "),
    ],
)
def test_another_trainers_key_gets_ours_or_is_called_unsupported(override, said):
    with pytest.raises(rlhf.InputError, match=said):
        configured(override)


def test_every_suggested_key_exists():
    for ours in TRL_KEYS.values():
        section, key = ours.split(".")
        assert key in Config.model_fields[section].annotation.model_fields, ours


def test_a_list_of_functions_is_their_sum():
    listed = {"function": ["a.py:f", {"function": len, "weight": 2}], "convention": "messages", "clip": 3}
    reward = configured(reward=listed).reward
    parts = [(part.function, part.weight, part.convention) for part in reward.sources]
    assert (parts, reward.clip) == ([("a.py:f", 1, "messages"), (len, 2, "messages")], 3)
    assert [part.function for part in configured(reward=[len, max]).reward.sources] == [len, max]
    with pytest.raises(rlhf.InputError, match="a sum already"):
        configured(reward={"function": ["a.py:f"], "sum": [{"model": "r"}]})


def test_a_list_of_functions_trains(world, tmp_path):
    listed = f"reward.function=[{REWARDS}:letter_e, {REWARDS}:kind_words]"
    rlhf.train(configure(world, tmp_path, listed, "train.steps=1", "generation.max_answer_tokens=8"))
    (row,) = rows(tmp_path)
    assert row["reward"] == pytest.approx(row["reward/letter_e"] + row["reward/kind_words"])
