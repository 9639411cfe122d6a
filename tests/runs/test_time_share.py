"""When checkpoints are put off, on a clock that moves only with steps and saves."""

from types import SimpleNamespace

import pytest

import rlhf
from rlhf.config import load_config
from rlhf.loop import timeline
from rlhf.runs.checkpoints import Checkpoints
from rlhf.tasks.rl.task import RLTask
from tests.helpers import configure

QUICK = ("train.steps=12", "train.batch_size=2", "generation.max_answer_tokens=8", "guards.probe_answers=4")
EVERY_STEP = list(range(13))


@pytest.fixture
def saved_steps(world, tmp_path, monkeypatch):
    def run(*overrides, seconds_a_save):
        clock, saved = SimpleNamespace(now=0.0), []
        save, step = Checkpoints.save, RLTask.step

        def slow_save(self, number, *rest):
            clock.now += seconds_a_save
            saved.append(number)
            save(self, number, *rest)

        def slow_step(self, plan):
            clock.now += 1
            return step(self, plan)

        monkeypatch.setattr(timeline, "time", SimpleNamespace(monotonic=lambda: clock.now))
        monkeypatch.setattr(Checkpoints, "save", slow_save)
        monkeypatch.setattr(RLTask, "step", slow_step)
        rlhf.train(
            configure(world, tmp_path, *QUICK, "guards.enabled=false", "checkpoint.every=1", *overrides)
        )
        return saved

    return run


def test_slow_checkpoints_are_put_off_until_they_fit_the_share(saved_steps):
    # Step 0 holds no optimizer, so the next save is expected to take 6 s. With the 2 s spent, that is 0.9 of
    # the time at step 7. From then on a save is known to take 2 s.
    assert saved_steps("checkpoint.time_share=0.9", seconds_a_save=2) == [0, *range(7, 13)]


def test_the_last_step_is_saved_whatever_it_costs(saved_steps):
    assert saved_steps("checkpoint.time_share=0.05", seconds_a_save=60) == [0, 12]


def test_quick_checkpoints_are_never_put_off(saved_steps):
    assert saved_steps("checkpoint.time_share=0.05", seconds_a_save=0.5) == EVERY_STEP


def test_a_chosen_interval_is_kept_also_by_the_runs_own_config(saved_steps, tmp_path):
    assert saved_steps(seconds_a_save=60) == EVERY_STEP
    assert load_config(tmp_path / "config.yaml", []).checkpoint.time_share is None
