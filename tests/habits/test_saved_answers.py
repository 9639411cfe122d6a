import csv
import gzip
import json
import sys

import pytest

import rlhf
from tests.habits.answers import inside, planted, prose
from tests.helpers import rlhf_command, run

BEFORE, AFTER = prose(0), planted(prose(1), inside("as you know"), every=3)


def saved(path, answers, first=0):
    rows = [
        {"prompt": f"Question {first + index}?", "answer": answer} for index, answer in enumerate(answers)
    ]
    if path.suffix == ".csv":
        with path.open("w", encoding="utf-8-sig", newline="") as file:
            csv.writer(file).writerows([("Question", "Response"), *(row.values() for row in reversed(rows))])
    else:
        if "chat" in path.name:
            roles = ("user", "assistant")
            rows = [
                {"messages": [{"role": r, "content": t} for r, t in zip(roles, row.values(), strict=True)]}
                for row in rows
            ]
        with (gzip.open if path.suffix == ".gz" else open)(path, "wt") as file:
            file.writelines(json.dumps(row) + "\n" for row in rows)
    return path


@pytest.mark.parametrize("name", ["after.jsonl.gz", "after.csv", "chat.jsonl"])
def test_any_format_gives_the_same_habit_and_keeps_empty_answers(tmp_path, name):
    before = saved(tmp_path / "before.jsonl", BEFORE)
    audit = rlhf.audit(before=before, after=saved(tmp_path / name, AFTER))
    assert [(each["phrase"], each["after"]) for each in audit["habits"]] == [("as you know", 43 / 128)]
    assert audit["verdict"] == "healthy" and "gain_share" not in audit["habits"][0]
    silent = rlhf.audit(before=before, after=saved(tmp_path / name, planted(AFTER, lambda _: "", every=2)))
    assert silent["actor"]["empty_share"] == 0.5 and silent["findings"][0]["kind"] == "eos_collapse"


def test_the_command_needs_no_torch_and_refuses_one_answer_for_everything(tmp_path):
    before, after = (
        saved(tmp_path / "b.jsonl", BEFORE),
        saved(tmp_path / "a.jsonl", [BEFORE[0]] * 100, first=20),
    )
    code = "import sys; sys.modules['torch'] = None; from rlhf.cli.commands import app; app()"
    done = run(sys.executable, "-c", code, "audit", "--before", before, "--after", after)
    assert done.returncode == 3 and "mode_collapse" in done.stdout and "Degenerate." in done.stdout
    assert "Left out 28 of the prompts" in done.stderr


def test_a_prediction_is_read_before_the_expected_answer_and_a_null_is_empty(tmp_path):
    for name, answers in (("before", BEFORE), ("after", planted(AFTER, lambda _: None, every=2))):
        rows = [
            {"question": f"Q{row}?", "answer": "Gold.", "prediction": [a]} for row, a in enumerate(answers)
        ]
        (tmp_path / f"{name}.json").write_text(json.dumps(rows))
    audit = rlhf.audit(before=tmp_path / "before.json", after=tmp_path / "after.json")
    assert audit["actor"]["empty_share"] == 0.5 and "from 'prediction'" in audit["notes"][0]
    few = saved(tmp_path / "few.jsonl", BEFORE[:2])
    assert rlhf.audit(before=few, after=few)["verdict"] == "not fully judged"


def test_bad_input_names_the_cause(tmp_path):
    before = saved(tmp_path / "b.jsonl", BEFORE)
    with pytest.raises(rlhf.InputError, match="share no prompt"):
        rlhf.audit(before=before, after=saved(tmp_path / "a.jsonl", AFTER, first=500))
    (tmp_path / "odd.jsonl").write_text('{"prompt": "Question 1?", "said": "Yes."}\n')
    with pytest.raises(rlhf.InputError, match=r"data\.answer_column"):
        rlhf.audit(before=before, after=tmp_path / "odd.jsonl")
    done = rlhf_command("audit", "--before", before)
    assert done.returncode == 2 and "--after" in done.stderr
