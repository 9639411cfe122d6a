"""The speed benchmarks reach into the trainer by name, so a renamed part must fail here first."""

from benchmarks.timing import time_our_steps
from rlhf.loop.updates import Updates
from rlhf.rollout import backend
from rlhf.toy.world import settings
from tests.helpers import SHORT


def test_every_phase_of_a_step_is_timed(world, tmp_path, monkeypatch):
    for owner, name in ((backend, "generate"), (Updates, "apply")):  # so that the timers come off again
        monkeypatch.setattr(owner, name, getattr(owner, name))
    monkeypatch.setattr("benchmarks.timing.quieten", lambda: None)
    timings = time_our_steps(settings(world, tmp_path), list(SHORT))
    assert len(timings.steps) == 3
    assert timings.steps[0].keys() >= {"generation", "reference", "reward", "critic", "actor", "optimizers"}
