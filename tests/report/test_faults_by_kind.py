"""A fault is found whatever else the log holds, and whichever trainer wrote it."""

import json
import math
import random

import pytest

from rlhf.config import Config
from rlhf.guards.history import StepNumbers
from rlhf.guards.monitor import Monitor
from tests.report.logs import diagnose_text, kinds, seen
from tests.report.test_rl_logs import grpo, printed, run, verl

NAN = math.nan


def fine_tuning(changes=lambda step, noise: {}, since=30, steps=60):
    noise = random.Random(1)
    for step in range(1, steps + 1):
        row = {"loss": 0.7 + 1 / step**0.5 + noise.gauss(0, 0.05), "grad_norm": noise.uniform(0.5, 1.5)}
        yield step, row | (changes(step, noise) if step > since else {})


def bars(rows):
    def bar(step, row):
        figures = ", ".join(f"{name}={value:.3g}" for name, value in row.items())
        return f"\rEpoch 0: {step}%|██  | {step}/100 [00:03<00:20, 4.1it/s, {figures}, chosen_reward=0.2]"

    evaluation = "\nEval stage: 50%|██  | 1/2 [00:01<00:01, 1it/s, loss=9e+9]\n"
    return "".join(bar(step - 1, row) + bar(step, row) for step, row in rows) + bar(*rows[-1]) + evaluation


def json_lines(prefix):
    return lambda rows: "".join(
        json.dumps({prefix + name: value for name, value in row.items()} | {"step": step}) + "\n"
        for step, row in rows
    )


WRITERS = {
    "trainer": printed(dict),
    "with an accuracy": printed(lambda row: row | {"entropy": 1.9, "mean_token_accuracy": 0.6}),
    "with a score": printed(lambda row: row | {"f1_score": 0.5}),
    "pairs": printed(lambda row: row | {"rewards/chosen": 0.3, "rewards/rejected": -0.2}),
    "json lines": json_lines(""),
    "tracker": json_lines("train/"),
    "bars": bars,
}
FAULTS = {
    "zero, norm stuck at 1": (lambda step, noise: {"loss": 0.0, "grad_norm": 1.0}, "zero_loss"),
    "zero, live norm": (lambda step, noise: {"loss": 0.0}, "zero_loss"),
    "no gradient": (lambda step, noise: {"grad_norm": 0.0}, "not_learning"),
    "risen": (lambda step, noise: {"loss": min(step - 28, 6) + noise.gauss(0, 0.05)}, "loss_spike"),
    "nan loss": (lambda step, noise: {"loss": NAN}, "non_finite"),
    "nan elsewhere": (lambda step, noise: {"logps/whatever": NAN}, "non_finite"),
}


@pytest.mark.parametrize("write", WRITERS.values(), ids=WRITERS)
def test_every_supervised_log_shows_every_fault(tmp_path, write):
    assert diagnose_text(tmp_path, write(list(fine_tuning()))).findings == []
    for name, (changes, kind) in FAULTS.items():
        diagnosis = diagnose_text(tmp_path, write(list(fine_tuning(changes))))
        assert (kinds(diagnosis), diagnosis.degenerate) == ([kind], True), name
        assert 30 <= diagnosis.findings[0].step <= 40, name


@pytest.mark.parametrize(("fault", "kind"), [("no gradient", "not_learning"), ("risen", "loss_spike")])
def test_our_own_supervised_runs_are_watched_by_the_same_detectors(fault, kind):
    monitor = Monitor(Config(task="sft", actor={"model": "m"}, data={"path": "rows.jsonl"}))
    observed = [monitor.observe(step, StepNumbers(row)) for step, row in fine_tuning(FAULTS[fault][0])]
    assert not any(each.wants_probe for each in observed[:30])
    assert [found.kind for found in observed[-1].found["probe"]] == [kind]


@pytest.mark.parametrize(
    ("row", "expected"),
    [
        ({"loss": 0.0, "grad_norm": 1.0}, ["zero_loss"]),
        ({"loss": 0.6931, "grad_norm": 0.0}, ["not_learning"]),
        ({"loss": 0.0, "rewards/chosen": NAN, "rewards/margins": NAN}, ["zero_loss", "non_finite"]),
    ],
)
def test_a_fault_from_the_first_entry_is_found(tmp_path, row, expected):
    diagnosis = diagnose_text(tmp_path, f"{row}\n" * 12)
    assert (kinds(diagnosis), diagnosis.degenerate) == (expected, True)


@pytest.mark.parametrize(
    ("changes", "since"),
    [
        (lambda step, noise: {"grad_norm": 0.0}, 0),
        (lambda step, noise: {"loss": noise.expovariate(1)}, 0),
        (lambda step, noise: {"loss": 0.6 + step % 50 / 60}, 0),
        (lambda step, noise: {"loss": 0.0, "grad_norm": noise.uniform(0, 1e-3)}, 30),
        (lambda step, noise: {"loss": 0.01 if step < 100 else 0.2}, 30),
    ],
    ids=["norm never measured", "one row a batch", "sorted by length", "learned by heart", "small rise"],
)
def test_sound_fine_tuning_raises_nothing(tmp_path, changes, since):
    assert diagnose_text(tmp_path, printed(dict)(fine_tuning(changes, since, 400))).findings == []


def test_a_rise_that_passed_is_not_fatal(tmp_path):
    rows = fine_tuning(lambda step, noise: {"loss": 5.0} if step < 40 else {})
    diagnosis = diagnose_text(tmp_path, printed(dict)(rows))
    assert (kinds(diagnosis), diagnosis.degenerate) == (["loss_spike"], False)


def test_a_loss_that_was_never_above_zero_is_not_called_healthy(tmp_path):
    rows = fine_tuning(lambda step, noise: {"loss": 0.0}, since=0)
    assert diagnose_text(tmp_path, printed(dict)(rows)).verdict == "not fully judged"


def test_another_trainers_file_may_be_named_as_ours(tmp_path):
    text = json_lines("")(fine_tuning(FAULTS["risen"][0]))
    assert kinds(diagnose_text(tmp_path, text, name="metrics.jsonl")) == ["loss_spike"]


def test_a_nan_in_any_figure_of_an_rl_log_is_named(tmp_path):
    table = "Step | Training Loss | reward | kl\n" + "".join(
        f"{n} | -0.1 | {n % 3} | nan\n" for n in range(9)
    )
    with_nan = verl(run()).replace("\n", " - critic/values/mean:nan\n")
    for text, name in ((table, "KL"), (with_nan, "critic/values")):
        diagnosis = diagnose_text(tmp_path, text)
        assert (kinds(diagnosis), diagnosis.degenerate) == (["non_finite"], True)
        assert name in diagnosis.findings[0].message


def test_a_mean_that_some_batches_lack_is_named_but_not_fatal(tmp_path):
    rows = [(step, grpo(row) | {"rewards/code/mean": NAN if step % 3 else 0.5}) for step, row in run(62)]
    diagnosis = diagnose_text(tmp_path, printed(dict)(rows))
    assert (seen(diagnosis), diagnosis.degenerate) == ([("non_finite", 1)], False)


def test_a_policy_that_gets_no_gradient_is_found(tmp_path):
    diagnosis = diagnose_text(tmp_path, printed(lambda r: grpo(r) | {"loss": 0.02, "grad_norm": 0.0})(run()))
    assert (kinds(diagnosis), diagnosis.degenerate) == (["not_learning"], True)


@pytest.mark.parametrize(
    ("name", "score", "is_lost"),
    [
        ("rewards/sums", lambda step: max(0, 0.3 - step / 100), True),
        ("rewards/sums/mean", lambda step: 0.6 * (40 < step < 180), True),
        ("rewards/sums", lambda step: 0.1 * (step in (10, 35, 40)), False),
        ("rewards/sums", lambda step: 0.0, False),
        ("rewards/sums", lambda step: min(0, step / 100 - 0.3), False),
        ("rewards/length_penalty", lambda step: max(0, 0.3 - step / 100), False),
    ],
    ids=["from the start", "learned first", "rare", "never earned", "a cost", "a penalty"],
)
def test_the_part_of_a_reward_that_fell_to_zero_is_named(tmp_path, name, score, is_lost):
    rows = [(step, grpo(row) | {name: score(step)}) for step, row in run()]
    diagnosis = diagnose_text(tmp_path, printed(dict)(rows))
    assert ["'sums' has fallen" in found.message for found in diagnosis.findings] == [True] * is_lost
    assert diagnosis.degenerate == is_lost


def test_a_figure_is_known_with_mean_after_its_name(tmp_path):
    lines = [
        json.dumps(grpo(row) | {"global_step/max_steps": f"{step}/300"}).replace("entropy", "entropy/mean")
        for step, row in run(entropy=4.0)
    ]
    assert seen(diagnose_text(tmp_path, "\n".join(lines))) == [("entropy_explosion", 170)]
