"""The regression test: past step 200 the unguarded actor says nothing, and one setting saves it."""

import pytest

import rlhf
from benchmarks.collapse import GUARDS_ALONE, empty_after_step_200, measure_export
from rlhf.toy.world import GUARDED, UNGUARDED
from tests.helpers import configure, decisions


def test_unguarded_the_actor_collapses_and_is_reported(world, tmp_path):
    result = rlhf.train(configure(world, tmp_path, *UNGUARDED, short=False))
    assert empty_after_step_200(tmp_path) >= 0.9
    assert measure_export(world, tmp_path)["empty"] >= 0.9
    assert (result.status, result.exit_code) == ("degenerate", 3)
    assert set(decisions(tmp_path)) >= {("eos_collapse", "warn"), ("reward_saturation", "warn")}
    assert {action for _, action in decisions(tmp_path)} == {"warn"}


def test_the_guards_alone_act_on_the_collapse_and_export_real_answers(world, tmp_path):
    rlhf.train(configure(world, tmp_path, *GUARDS_ALONE, short=False))
    measured = measure_export(world, tmp_path)
    assert ("eos_collapse", "tighten") in decisions(tmp_path)
    assert measured["empty"] <= measured["reference_empty"] + 0.1
    assert measured["words"] >= 0.4 * measured["reference_words"]


def test_with_calibration_too_the_export_is_healthy_with_no_floor_and_has_learned(world, tmp_path):
    result = rlhf.train(configure(world, tmp_path, *GUARDED, short=False))
    measured = measure_export(world, tmp_path)
    assert (result.status, result.exported_step) == ("completed", 250)
    assert measured["empty"] == pytest.approx(measured["reference_empty"], abs=0.05)
    assert measured["words"] >= 0.5 * measured["reference_words"]
    assert measured["gain"] >= 0.5
    assert measured["collapse_alarms"] == 0
