"""The manifest's schema, against a manifest that the first release wrote, migrated."""

import json

import pytest
from pydantic import ValidationError

import rlhf
from rlhf.algorithms.advantages import Whitener
from rlhf.runs.format import migrated, require_layout
from tests.helpers import ROOT, configure

MANIFEST = ROOT / "tests/release/stored/full/checkpoints/step-000008/manifest.json"


@pytest.mark.parametrize(
    "path",
    [
        ("updates",),
        ("state", "kl_factor"),
        ("state", "progress", "weights_step"),
        ("state", "guards", "policy", "tightness"),
        ("state", "guards", "history", "unscored_steps"),
        ("state", "snapshots", "latest", "field"),
    ],
    ids=lambda path: path[-1],
)
def test_a_renamed_field_is_refused_at_any_depth(path):
    content = owner = migrated(json.loads(MANIFEST.read_text())["content"], 1)
    require_layout(content)
    *parents, name = path
    for key in parents:
        owner = owner[key]
    owner["renamed"] = owner.pop(name)
    with pytest.raises(ValidationError) as refusal:
        require_layout(content)
    assert {error["loc"] for error in refusal.value.errors()} >= {(*parents, "renamed")}


def test_no_checkpoint_is_written_by_a_class_whose_field_was_renamed(world, tmp_path, monkeypatch):
    monkeypatch.setattr(Whitener, "state_dict", lambda self: {"centre": 0.0, "mean_square": 1.0})
    with pytest.raises(ValidationError, match="centre"):
        rlhf.train(configure(world, tmp_path))
    assert not list(tmp_path.glob("checkpoints/step-*"))
