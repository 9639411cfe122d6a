"""Snapshots that are too large to hold in memory."""

import resource
import signal
from contextlib import closing

import pytest
import torch

import rlhf
from rlhf.engine.start import plain_engine
from rlhf.loop.observer import Observer
from rlhf.runs.spooled import SpooledWeights
from rlhf.tasks.train import assemble
from tests.helpers import configure, trainer_for


@pytest.fixture(autouse=True)
def on_disk(monkeypatch):
    monkeypatch.setattr("rlhf.runs.spooled._IN_MEMORY_BYTES", 100)


def test_tensors_come_back_as_they_were_put_and_leave_no_file(tmp_path):
    torch.manual_seed(0)
    tensors = {"small": torch.randn(3), "turned": torch.randn(40, 7).T, "scalar": torch.randn(())}
    spooled, expected = SpooledWeights(tmp_path), {name: tensor.clone() for name, tensor in tensors.items()}
    for name, tensor in tensors.items():
        spooled.put(name, tensor)
        tensor.zero_()
        spooled["small"].zero_()
    torch.testing.assert_close(dict(spooled), expected, atol=0, rtol=0)
    assert not list(tmp_path.iterdir())


def test_a_full_disk_is_named(tmp_path):
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    resource.setrlimit(resource.RLIMIT_FSIZE, (1_000_000, limits[1]))
    try:
        with pytest.raises(rlhf.InputError, match=f"Cannot write {tmp_path}.*--resume"):
            SpooledWeights(tmp_path).put("large", torch.zeros(300_000))
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)


def test_snapshots_on_the_disk_come_back_through_a_checkpoint_in_shards(world, tmp_path, monkeypatch):
    monkeypatch.setattr("rlhf.runs.checkpoints._SHARD_ELEMENTS", 10_000)
    tmp_path /= "not there yet"
    config = configure(world, tmp_path, "train.steps=3", "guards.probe_every=2")
    first = trainer_for(config)
    with closing(first.recorder):
        first.run(interrupted=lambda: False)
        first.timeline.save()
    assert len(list(tmp_path.glob("checkpoints/step-000003/kept-latest-*"))) > 1
    resumed = assemble(config, plain_engine(config)[0], Observer(), tmp_path, resume=True)
    resumed.recorder.close()
    before, after = (trainer.supervisor.snapshots.latest for trainer in (first, resumed))
    assert (after.step, after.weights.keys()) == (2, first.task.actor.shapes.keys())
    torch.testing.assert_close(dict(after.weights), dict(before.weights), atol=0, rtol=0)


def test_with_the_guards_off_no_weights_are_kept_to_go_back_to(world, tmp_path):
    settings = ("train.steps=5", "checkpoint.every=2", "guards.probe_every=3")
    first = trainer_for(configure(world, tmp_path, *settings, "guards.enabled=false"))
    with closing(first.recorder):
        first.run(interrupted=lambda: False)
        first.timeline.save()
    snapshots = first.supervisor.snapshots
    assert snapshots.latest.step == 4 and not snapshots.latest.weights and not snapshots.start.weights
    assert not list(tmp_path.glob("checkpoints/*/kept-*"))

    guarded = trainer_for(configure(world, tmp_path, *settings), resume=True)
    guarded.recorder.close()
    latest, stored = guarded.supervisor.snapshots.latest, guarded.timeline.checkpoints
    assert latest.step == 4
    torch.testing.assert_close(
        dict(latest.weights), dict(stored.tensors(4, "actor", "weight")), atol=0, rtol=0
    )
