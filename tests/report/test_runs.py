import json
import math

import pytest

from rlhf.core.errors import InputError
from rlhf.reports.diagnose import diagnose
from tests.report.logs import collapsed, diagnose_text, event, kinds, metrics, seen, write_run


@pytest.mark.parametrize("count", [1, 3, 30, 300])
def test_healthy_metrics_raise_nothing(tmp_path, count):
    diagnosis = diagnose(write_run(tmp_path, metrics(count)))
    assert (diagnosis.findings, diagnosis.degenerate, diagnosis.verdict) == ([], False, "healthy")


def test_a_collapse_is_found_from_the_numbers_alone(tmp_path):
    diagnosis = diagnose(write_run(tmp_path, metrics(300, collapsed(200))))
    (finding,) = diagnosis.findings
    assert finding.kind == "eos_collapse"
    assert 200 <= finding.step < 210
    assert "90% of answers are empty" in finding.message
    assert diagnosis.degenerate
    assert diagnose(tmp_path / "metrics.jsonl").findings == [finding]
    assert diagnose((tmp_path / "metrics.jsonl").rename(tmp_path / "copy.txt")).findings == [finding]


@pytest.mark.parametrize(
    ("change", "kind"),
    [
        ({"kl": 200.0}, "kl_blowup"),
        ({"critic_loss": 0.0}, "zero_loss"),
        ({"critic_loss": 900.0}, "critic_divergence"),
        ({"actor_loss": None, "critic_loss": None}, "non_finite"),
        ({"reward": math.nan}, "non_finite"),
    ],
)
def test_other_lasting_faults_are_degenerate(tmp_path, change, kind):
    diagnosis = diagnose(write_run(tmp_path, metrics(100, lambda step: change if step > 60 else {})))
    assert kinds(diagnosis).count(kind) == 1
    assert diagnosis.degenerate


def test_empty_from_the_first_step_is_degenerate(tmp_path):
    assert kinds(diagnose(write_run(tmp_path, metrics(50, collapsed(1))))) == ["eos_collapse"]


def test_one_word_answers_are_healthy(tmp_path):
    rows = metrics(100, lambda step: {"answer_tokens": 2.5 if step < 20 else 1.0, "empty_share": 0.0})
    assert diagnose(write_run(tmp_path, rows)).findings == []


def test_a_collapse_that_passed_is_listed_but_not_degenerate(tmp_path):
    diagnosis = diagnose(write_run(tmp_path, metrics(300, collapsed(100, 130))))
    assert (kinds(diagnosis), diagnosis.degenerate) == (["eos_collapse"], False)


def test_events_become_one_finding_an_episode(tmp_path):
    events = [event(60, "warn"), event(63, "tighten"), event(70, "skip", "non_finite")]
    events += [event(73, "rollback"), event(280, "warn")]
    rows = metrics(300, collapsed(55, 73))
    diagnosis = diagnose(write_run(tmp_path, rows, events=events, status="completed"))
    assert seen(diagnosis) == [("eos_collapse", 60), ("non_finite", 70), ("eos_collapse", 280)]
    assert diagnosis.findings[0].message.startswith("rollback at 73.")
    assert not diagnosis.degenerate


@pytest.mark.parametrize(
    ("status", "verdict"),
    [
        ("completed", "healthy"),
        ("interrupted", "interrupted"),
        ("stopped", "degenerate"),
        ("degenerate", "degenerate"),
    ],
)
def test_an_ended_run_is_judged_by_its_status(tmp_path, status, verdict):
    diagnosis = diagnose(write_run(tmp_path, metrics(20), events=[], status=status, message="Why."))
    report = json.loads(json.dumps(diagnosis.as_json(), allow_nan=False))
    assert (report["verdict"], report["status"], report["summary"]) == (verdict, status, "Why.")
    assert diagnosis.degenerate == (verdict == "degenerate")


@pytest.mark.parametrize(
    ("probes", "events", "degenerate"),
    [
        ({20: True, 40: False}, [], True),
        ({20: False, 40: True}, [], False),
        ({40: False}, [event(40, "rollback")], False),
    ],
)
def test_a_running_run_is_judged_by_its_latest_probe(tmp_path, probes, events, degenerate):
    rows = metrics(45, lambda step: {"probe/healthy": probes.get(step)})
    assert diagnose(write_run(tmp_path, rows, events=events)).degenerate == degenerate


def test_a_running_run_shows_a_collapse_before_its_guards_do(tmp_path):
    write_run(tmp_path, metrics(60, collapsed(45)), events=[])
    with (tmp_path / "metrics.jsonl").open("a") as file:
        file.write('{"step": 61, "rew')
    diagnosis = diagnose(tmp_path)
    assert (kinds(diagnosis), diagnosis.degenerate) == (["eos_collapse"], True)
    assert diagnosis.as_json()["last_step"] == 60
    assert not any("unreadable" in note for note in diagnosis.log.notes)


def test_a_damaged_line_is_counted(tmp_path):
    lines = [json.dumps(row) for row in metrics(5)]
    diagnosis = diagnose_text(tmp_path, "\n".join([*lines[:2], "oops", *lines[2:]]), name="metrics.jsonl")
    assert diagnosis.log.notes == ["metrics.jsonl: 1 unreadable line(s) left out, from line 3."]


@pytest.mark.parametrize("text", ["", "not json\n", '{"step": 1, "speed": 3}\n', "[1, 2]\n"])
def test_unreadable_metrics_are_an_error(tmp_path, text):
    with pytest.raises(InputError, match=r"metrics\.jsonl"):
        diagnose_text(tmp_path, text, name="metrics.jsonl")


def test_a_missing_path_and_an_empty_folder_are_errors(tmp_path):
    for path in (tmp_path, tmp_path / "absent"):
        with pytest.raises(InputError, match="Give a run's folder"):
            diagnose(path)


def test_metrics_alone_show_an_explosion_of_entropy(tmp_path):
    rows = metrics(100, lambda step: {"entropy": 5.2 if step > 60 else 0.3})
    diagnosis = diagnose(write_run(tmp_path, rows))
    assert (kinds(diagnosis), diagnosis.degenerate) == (["entropy_explosion"], True)
