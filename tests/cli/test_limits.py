"""Oversized input is refused, or read, in a process with little memory to spare."""

import json
import tracemalloc

import pytest

import rlhf
from rlhf.config import load_config
from rlhf.data.cells import unpacked
from tests.helpers import config_file
from tests.processes import Command
from tests.report.logs import metrics, write_run

LAYERS = (f"&a{n} [{', '.join([f'*a{n - 1}'] * 9)}]" for n in range(1, 12))
ALIASES = f"[&a0 [1], {', '.join(LAYERS)}]"
CHAIN = f"[&a0 [1], {', '.join(f'&a{n} [*a{n - 1}]' for n in range(1, 60))}]"


def refusal(tmp_path, *arguments):
    with Command(tmp_path / "log", *arguments, spare_memory=600 * 2**20) as run:
        assert run.status() == 2 and "Traceback" not in run.output, run.output[-2000:]
    assert len(run.output) < 1000
    return run.output


@pytest.mark.parametrize(
    ("value", "limit"),
    [
        (ALIASES, "20,000 values"),
        (CHAIN, "32 levels"),
        ("&a [*a]", "32 levels"),
        ("[" * 1000 + "]" * 1000, "32 levels"),
        ("x" * 300_000, "256 KiB"),
    ],
    ids=["aliases", "chain", "circle", "deep", "long"],
)
def test_an_oversized_config_is_refused_by_its_limit(tmp_path, value, limit):
    (tmp_path / "run.yaml").write_text(f"seed: {value}\n")
    assert f"limit of {limit}" in refusal(tmp_path, "train", tmp_path / "run.yaml")


def test_an_override_has_the_same_limits_and_ordinary_aliases_still_work(tmp_path):
    path = tmp_path / "run.yaml"
    path.write_text("actor: &it {model: m}\ncritic: {<<: *it}\nreward: *it\ndata: {path: d}\n")
    assert load_config(path).critic.model == "m"
    assert "limit of 20,000 values" in refusal(tmp_path, "train", path, f"seed={ALIASES}")


@pytest.mark.parametrize("depth", [900, 100_000])
def test_a_deep_column_is_refused_with_its_line(world, tmp_path, depth):
    deep = "[" * depth + "]" * depth
    (tmp_path / "rows.jsonl").write_text(f'{{"prompt": "a"}}\n{{"prompt": "b", "extra": {deep}}}\n')
    said = refusal(
        tmp_path, "train", config_file(world, tmp_path / "run", f"data.path={tmp_path}/rows.jsonl")
    )
    assert "line 2" in said and "limit of 64 levels" in said
    assert unpacked(deep) == deep  # in a table's cell, it stays text


def test_a_huge_prompt_is_left_out_without_being_tokenized(world, tmp_path):
    (tmp_path / "rows.jsonl").write_text(json.dumps({"prompt": "a few words " * 790_000}))
    said = refusal(
        tmp_path, "train", config_file(world, tmp_path / "run", f"data.path={tmp_path}/rows.jsonl")
    )
    assert "Left out 1 row longer than data.max_prompt_tokens" in said


def test_a_runs_log_takes_less_memory_than_disk(tmp_path):
    def peak(steps):
        write_run(tmp_path, metrics(steps), events=[], status="completed")
        tracemalloc.start()
        try:
            assert rlhf.report(tmp_path)["last_step"] == steps
            return tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()

    with pytest.MonkeyPatch.context() as patch:  # at this size, finding the encoding would be the peak
        patch.setattr("rlhf.reports.log.LogFile.telling_bytes", 1)
        peak(10)
        assert peak(30_000) < (tmp_path / "metrics.jsonl").stat().st_size
