import gzip
import json
import math

import pytest

from rlhf.core.errors import InputError
from rlhf.reports.diagnose import diagnose
from tests.report.logs import diagnose_text, kinds, seen

NAN = math.nan
DYING = [1.9, 1.8, 1.85, 0.0, 0.0, 0.0]


def printed(losses, norms=None):
    extras = [{"grad_norm": norm} for norm in norms] if norms else [{}] * len(losses)
    return "".join(
        f"{ {'loss': loss, **extra, 'epoch': 0.5} }\n" for loss, extra in zip(losses, extras, strict=True)
    )


def bar(step):
    return f"\r {step}%|\x1b[32m██        \x1b[0m| {step}/100 [00:03<00:20,  4.1it/s]"


def console(losses):
    """As tqdm leaves it: a stale bar, the line, then the bar again."""
    return "Map: 100%|███| 500/500 [00:01<00:00]\n" + "".join(
        f"{bar(10 * index - 2)}\r    \r\x1b[1m{{'loss': '{loss:.4g}', 'learning_rate': '1e-05'}}\x1b[0m\n"
        + bar(10 * index)
        for index, loss in enumerate(losses, 1)
    )


def test_a_sudden_zero_gets_a_cause_and_a_remedy(tmp_path):
    diagnosis = diagnose_text(tmp_path, printed(DYING))
    assert (seen(diagnosis), diagnosis.degenerate) == ([("zero_loss", 4)], True)
    assert diagnosis.log.step_name == "log entry"
    assert all(word in diagnosis.findings[0].message for word in ("1.85", "fp32", "logging_nan_inf_filter"))


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be"])
@pytest.mark.parametrize("newline", ["\n", "\r\n"])
def test_console_output_is_read_however_it_was_saved(tmp_path, encoding, newline):
    diagnosis = diagnose_text(tmp_path, console(DYING).replace("\n", newline), encoding)
    assert [row.values["loss"] for row in diagnosis.log.rows] == DYING
    assert seen(diagnosis) == [("zero_loss", 40)]


def test_gzip_is_read_and_a_truncated_one_is_an_error(tmp_path):
    path, packed = tmp_path / "train.log.gz", gzip.compress(printed(DYING).encode())
    path.write_bytes(packed)
    assert kinds(diagnose(path)) == ["zero_loss"]
    path.write_bytes(packed[:-12])
    with pytest.raises(InputError, match="Cannot read"):
        diagnose(path)


@pytest.mark.parametrize(
    ("losses", "norms", "expected", "degenerate"),
    [
        ([3e12, 0.0, 0.0, 0.0], [NAN] * 4, [("non_finite", 1), ("zero_loss", 2)], True),
        ([4.0, 4.1, NAN, 4.2, NAN, 4.0], None, [("non_finite", 3)], True),
        ([2.0, 2.1, 2.0, 2.1, 2.0], [1.0, NAN, NAN, NAN, NAN], [("non_finite", 2)], True),
        ([2.0, 2.1, 0.0, 0.0], [1.3, 1.414, 1.414, 1.414], [("zero_loss", 3)], True),
        ([2.0, 2.1, 0.0], None, [("zero_loss", 3)], True),
        ([2.0, 2.1, 900.0, 2.0], None, [("loss_spike", 3)], False),
        ([2.0, 2.1, 900.0, 11.0], None, [("loss_spike", 3)], True),
        ([2.0, 2.1, 2.0, 1.9, 1.8], [math.inf, NAN, 1.2, math.inf, 1.1], [], False),
        ([2.0, 0.3, 0.01, 0.0002, 0.0, 0.0], None, [], False),
        ([0.0, 0.0, 0.0], [0.4, 0.3, 0.5], [], False),
    ],
    ids=[
        "nan gradients",
        "intermittent nan",
        "lasting overflow",
        "stale norm",
        "cut at the first zero",
        "passing spike",
        "lasting spike",
        "scaler overflow",
        "smooth fall",
        "policy loss",
    ],
)
def test_loss_histories(tmp_path, losses, norms, expected, degenerate):
    diagnosis = diagnose_text(tmp_path, printed(losses, norms))
    assert (seen(diagnosis), diagnosis.degenerate) == (expected, degenerate)
    json.dumps(diagnosis.as_json(), allow_nan=False)


def test_the_newest_trainer_state_of_a_folder_is_read(tmp_path):
    history = [{"loss": loss, "step": 50 * index} for index, loss in enumerate(DYING, 1)]
    history += [{"eval_loss": NAN, "step": 300}, {"train_loss": 0.9, "step": 300}]
    for step, entries in ((50, history[:1]), (300, history)):
        (tmp_path / f"checkpoint-{step}").mkdir()
        state = json.dumps({"log_history": entries}, indent=2)
        (tmp_path / f"checkpoint-{step}" / "trainer_state.json").write_text(state)
    assert seen(diagnose(tmp_path)) == [("zero_loss", 200), ("non_finite", 300)]


def test_a_run_that_printed_only_its_average_is_judged_by_that(tmp_path):
    assert kinds(diagnose_text(tmp_path, "{'train_runtime': '3.1', 'train_loss': '0'}")) == ["zero_loss"]


@pytest.mark.parametrize(
    "text", ["", "the loss went down\n", bar(5), '{"log_history": []}', "\x00\x01\xff" * 99]
)
def test_a_log_with_no_steps_is_an_error(tmp_path, text):
    with pytest.raises(InputError, match="no training steps"):
        diagnose_text(tmp_path, text, "latin-1" if "\xff" in text else "utf-8")
