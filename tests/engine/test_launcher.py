import os
import socket
import subprocess
import sys

import pytest

from rlhf import InputError
from rlhf.core.launcher import Launch, find_launch, is_main_rank, rendezvous
from rlhf.engine.start import start_engine
from tests.helpers import configure, environment

TORCHRUN = "RANK=5 WORLD_SIZE=8 LOCAL_RANK=1 LOCAL_WORLD_SIZE=4"
DEEPSPEED = "RANK=5 WORLD_SIZE=8 LOCAL_RANK=1 LOCAL_SIZE=4"  # also through pdsh, MPICH and Intel MPI
OPEN_MPI = "@RANK=5 @SIZE=8 @LOCAL_RANK=1 @LOCAL_SIZE=4".replace("@", "OMPI_COMM_WORLD_")
MVAPICH = OPEN_MPI.replace("OMPI", "MV2")
HYDRA = "PMI_RANK=5 PMI_SIZE=8 MPI_LOCALRANKID=1 MPI_LOCALNRANKS=4"
SBATCH = "SLURM_PROCID=0 SLURM_LOCALID=0 SLURM_NTASKS=8 SLURM_JOB_ID=3007"
SRUN = f"{SBATCH} SLURM_PROCID=5 SLURM_LOCALID=1 SLURM_STEP_NUM_TASKS=8 SLURM_STEP_TASKS_PER_NODE=4(x2)"
SRUN_PER_NODE = f"{SBATCH} SLURM_PROCID=1 SLURM_STEP_NUM_TASKS=2 SLURM_STEP_TASKS_PER_NODE=1(x2)"


def variables(line):
    return dict(word.split("=") for word in line.split())


@pytest.fixture
def launched(monkeypatch):
    # Libraries that earlier tests have used leave an address behind.
    monkeypatch.setattr(os, "environ", {k: v for k, v in os.environ.items() if not k.startswith("MASTER_")})
    return lambda line: os.environ.update(variables(line))


@pytest.mark.parametrize(
    "line",
    [TORCHRUN, DEEPSPEED, OPEN_MPI, MVAPICH, HYDRA, SRUN]
    + [f"{SRUN_PER_NODE} {inner}" for inner in (TORCHRUN, OPEN_MPI, HYDRA)],
)
def test_each_launcher_gives_the_rank(launched, line):
    launched(line)
    assert find_launch() == Launch(rank=5, size=8, local_rank=1, local_size=4)
    assert not is_main_rank()


@pytest.mark.parametrize(
    "line",
    ["", SBATCH, f"{SBATCH} SLURM_STEP_NUM_TASKS=1", f"{SBATCH} SLURM_STEP_NUM_TASKS=8 SLURM_PTY_PORT=1"],
)
def test_a_process_on_its_own_waits_for_nobody(launched, line):
    launched(line)
    assert find_launch() is None
    assert is_main_rank()


@pytest.mark.parametrize(
    ("line", "address"),
    [
        ("SLURM_STEP_NODELIST=gpu[07-09,12],big1", "gpu07:29507"),
        ("SLURM_STEP_NODELIST=big1,gpu[07-09]", "big1:29507"),
        ("SLURM_STEP_NODELIST=rack[1-2]-n[03,05]", "rack1-n03:29507"),
        ("SLURM_STEP_NODELIST=a,b MASTER_ADDR=a-fast MASTER_PORT=7", "a-fast:7"),
    ],
)
def test_slurms_ranks_meet_on_the_first_node(launched, line, address):
    launched(f"{SRUN} {line}")
    assert "{MASTER_ADDR}:{MASTER_PORT}".format(**rendezvous(find_launch())) == address


def test_mpi_on_several_nodes_asks_for_an_address(launched, tmp_path, monkeypatch):
    pytest.importorskip("deepspeed")
    monkeypatch.setitem(sys.modules, "mpi4py", None)
    launched(OPEN_MPI)
    with pytest.raises(InputError, match="MASTER_ADDR"):
        start_engine(configure(tmp_path, tmp_path / "run"))


PROGRAM = """
import atexit, sys, pathlib, torch.distributed as dist
from rlhf.engine.start import start_engine
from tests.helpers import configure

atexit.register(lambda: print("group left" if dist.is_initialized() else "group destroyed"))
if sys.argv[1] == "own group":
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
for _ in range(2):
    engine, notes = start_engine(configure(pathlib.Path("."), pathlib.Path("run")))
    print(engine.ranks.gather(engine.ranks.rank), *notes)
assert sys.argv[1] != "crash"
"""


def outputs_of(lines, mode, folder):
    pytest.importorskip("deepspeed")
    with socket.socket() as spare:
        spare.bind(("127.0.0.1", 0))
        port = str(spare.getsockname()[1])
    processes = [
        subprocess.Popen(
            [sys.executable, "-c", PROGRAM, mode],
            env=environment(MASTER_PORT=port, CUDA_VISIBLE_DEVICES="", **variables(line)),
            cwd=folder,
            stdout=subprocess.PIPE,
            text=True,
        )
        for line in lines
    ]
    try:
        return [process.communicate(timeout=300)[0] for process in processes]
    finally:
        for process in processes:
            process.kill()


def test_sruns_tasks_share_one_group_between_runs_and_destroy_it_at_exit(tmp_path):
    step = "SLURM_STEP_NUM_TASKS=2 SLURM_STEP_TASKS_PER_NODE=2"
    tasks = [f"{step} SLURM_PROCID={rank} SLURM_LOCALID={rank}" for rank in (0, 1)]
    for output in outputs_of(tasks, "", tmp_path):
        assert output.count("[0, 1] Running on the CPU in fp32, 2 DeepSpeed ranks.") == 2
        assert "group destroyed" in output


@pytest.mark.parametrize("mode", ["own group", "crash"])
def test_the_group_is_left_if_it_is_the_callers_or_after_a_crash(tmp_path, mode):
    (output,) = outputs_of(["RANK=0 WORLD_SIZE=1 LOCAL_RANK=0"], mode, tmp_path)
    assert output.count("1 DeepSpeed rank.") == 2
    assert "group left" in output
