"""The best held-out score from before a resume stays in the running only if it was measured the same way."""

from rlhf.config import Config
from rlhf.loop.snapshots import _scored_by

JUDGE = {"url": "http://127.0.0.1:1/v1", "model": "m", "rubric": "Kind?"}


def scored_by(folder=None, **second_opinion):
    needed = {"actor": {"model": "a"}, "reward": {"model": "r"}, "data": {"path": "d"}}
    return _scored_by(Config(**needed, output_dir=folder, eval={"reward": second_opinion}))


def test_new_settings_do_not_change_the_digest_that_stored_runs_hold():
    assert scored_by(sum=[{"model": "s"}]) == "1584597198"
    assert scored_by(sum=[{"model": "s", "concurrency": 4}], on_error="skip") == "1584597198"


def test_a_reward_in_the_runs_folder_moves_with_it():
    assert scored_by("/a", model="/a/from_memory/m") == scored_by("/b", model="/b/from_memory/m")
    assert scored_by("/a", model="/a/from_memory/m") != scored_by("/b", model="/a/from_memory/m")


def test_a_judge_may_move_but_not_change():
    assert scored_by(judge=JUDGE) == scored_by(judge=JUDGE | {"url": "http://127.0.0.1:2/v1"})
    assert scored_by(judge=JUDGE) != scored_by(judge=JUDGE | {"rubric": "Short?"})
