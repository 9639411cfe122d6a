"""A job that is started again resumes its own run, and nobody else's."""

import subprocess
from pathlib import Path

import pytest

from rlhf import InputError
from rlhf.runs.folder import claiming, is_restart
from rlhf.tasks.train import observed_run
from tests.helpers import ROOT, rows
from tests.stages.helpers import Listener, stage_config, write_pairs


def torchrun(name, count):
    return {
        "TORCHELASTIC_ERROR_FILE": f"/logs/none_{name}/attempt_{count}/0/error.json",
        "TORCHELASTIC_RESTART_COUNT": str(count),
    }


def slurm(name, count):
    return {"SLURM_JOB_ID": name, "SLURM_RESTART_COUNT": str(count)}


@pytest.fixture
def under(monkeypatch):
    return lambda variables: [monkeypatch.setenv(*variable) for variable in variables.items()]


@pytest.mark.parametrize("launcher", [torchrun, slurm])
def test_only_a_later_attempt_of_the_same_job_is_a_restart(under, launcher, tmp_path):
    under(launcher("1", 0))
    with claiming(str(tmp_path), False, ()):
        (tmp_path / "config.yaml").touch()
    assert not is_restart(str(tmp_path))
    under(launcher("2", 0))
    with pytest.raises(InputError, match="earlier run"), claiming(str(tmp_path), False, ()):
        pass
    under(launcher("2", 1))
    assert not is_restart(str(tmp_path))
    under(launcher("1", 1))
    assert is_restart(str(tmp_path))


def test_a_requeued_run_finds_its_folder_and_goes_on(world, under, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    config = stage_config(
        "sft", world / "actor", write_pairs(tmp_path / "pairs.jsonl"), "unset", "checkpoint.every=2"
    )
    config = config.model_copy(update={"output_dir": None})
    under(slurm("7", 0))
    with pytest.raises(SystemExit):
        observed_run(config, False, Listener(dies_at=(1, 3)))
    under(slurm("7", 1))
    result = observed_run(config, False, Listener(dies_at=(1, 1)))
    assert list(Path("runs").iterdir()) == [result.output_dir]
    assert [row["step"] for row in rows(result.output_dir)] == [1, 2, 3, 4]


@pytest.mark.parametrize(
    ("status", "requeues", "is_requeued"),
    [(0, 0, False), (2, 0, False), (3, 0, False), (1, 0, True), (138, 9, True), (1, 10, False)],
)
def test_the_slurm_script_requeues_what_may_go_on(tmp_path, status, requeues, is_requeued):
    for tool, code in (("srun", status), ("scontrol", 0), ("deepspeed", 0)):
        (tmp_path / tool).write_text(f'#!/bin/sh\necho {tool} "$@"\nexit {code}\n')
        (tmp_path / tool).chmod(0o755)
    variables = slurm("7", requeues) | {"SLURM_SUBMIT_DIR": str(ROOT), "PATH": f"{tmp_path}:/usr/bin:/bin"}
    script = ROOT / "launch" / "slurm_two_nodes.sh"
    done = subprocess.run([script, "train.steps=5"], env=variables, capture_output=True, text=True)
    started, *rest = done.stdout.splitlines()
    assert started.endswith(f"train {ROOT}/configs/grpo-7b-8gpu.yaml output_dir=runs/slurm-7 train.steps=5")
    assert (done.returncode, rest) == (status, ["scontrol requeue 7"] * is_requeued)
