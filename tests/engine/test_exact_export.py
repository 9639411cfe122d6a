import shutil

import rlhf
from tests.helpers import configure, train_with, weight_gap
from tests.ranks.scenarios import LORA, SMALL, STILL


def test_lora_in_16_bits_exports_its_start_at_a_learning_rate_of_zero(world, tmp_path):
    folder = rlhf.train(configure(world, tmp_path / "run", *SMALL, *STILL, *LORA)).output_dir
    assert weight_gap(folder / "actor", world / "actor") == 0
    assert weight_gap(folder / "actor_ema", world / "actor") == 0


def test_a_start_that_has_gone_is_exported_rounded_and_says_so(world, tmp_path, caplog):
    start = shutil.copytree(world / "actor", tmp_path / "start")
    config = configure(world, tmp_path / "run", *SMALL, *STILL, *LORA, f"actor.model={start}")
    train_with(config, lambda *_: shutil.rmtree(start, ignore_errors=True))
    assert 0 < weight_gap(tmp_path / "run" / "actor", world / "actor") < 0.01
    assert "exported rounded" in caplog.text
