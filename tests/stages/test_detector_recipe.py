"""The detector that docs/extending.md shows works as it stands, under every task."""

import re

import rlhf
from rlhf.guards.detectors import DETECTORS
from tests.helpers import ROOT, configure, decisions
from tests.stages.helpers import run_stage


def test_the_recipe_warns_in_rl_and_does_no_harm_to_fine_tuning(world, pairs, tmp_path, monkeypatch):
    page, recipe = (ROOT / "docs" / "extending.md").read_text(encoding="utf-8"), {}
    exec(re.search(r"## A detector.*?```python\n(.*?)```", page, re.DOTALL)[1], recipe)
    monkeypatch.setitem(DETECTORS, recipe["heavy_clipping"], "warn")
    assert run_stage("sft", world / "actor", pairs, tmp_path / "sft").exit_code == 0
    rlhf.train(configure(world, tmp_path / "rl", "ppo.epochs=3", "ppo.clip=0.001", "train.steps=1"))
    assert ("heavy_clipping", "warn") in decisions(tmp_path / "rl")
