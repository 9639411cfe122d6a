"""Which rank this process is, as its launcher says in the environment. Imports no torch."""

import os
import re
from collections.abc import Sequence
from dataclasses import astuple, dataclass

_VARIABLES = (
    # torchrun, and DeepSpeed on one node or through pdsh, MPICH or Intel MPI
    ("RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE"),
    (
        "OMPI_COMM_WORLD_RANK",
        "OMPI_COMM_WORLD_SIZE",
        "OMPI_COMM_WORLD_LOCAL_RANK",
        "OMPI_COMM_WORLD_LOCAL_SIZE",
    ),
    ("MV2_COMM_WORLD_RANK", "MV2_COMM_WORLD_SIZE", "MV2_COMM_WORLD_LOCAL_RANK", "MV2_COMM_WORLD_LOCAL_SIZE"),
    ("PMI_RANK", "PMI_SIZE", "MPI_LOCALRANKID", "MPI_LOCALNRANKS"),  # the mpirun of MPICH and its kin
    # Only srun sets the step's size. SLURM_NTASKS is also seen by the one process of an sbatch script.
    ("SLURM_PROCID", "SLURM_STEP_NUM_TASKS", "SLURM_LOCALID", "SLURM_STEP_TASKS_PER_NODE"),
)
"""The innermost launcher comes first: srun may start mpirun, and either may start torchrun."""


@dataclass(frozen=True)
class Launch:
    rank: int = 0
    size: int = 1
    local_rank: int = 0
    local_size: int = 1


def find_launch() -> Launch | None:
    """None for a process on its own, which the single task of srun or mpirun also is."""
    for *names, local_size in _VARIABLES:
        if not all(name in os.environ for name in names):
            continue
        if names[0] == "SLURM_PROCID" and "SLURM_PTY_PORT" in os.environ:
            return None  # in the shell of `srun --pty`, no other task runs this command
        on_node = os.environ.get(local_size) or os.environ.get("LOCAL_SIZE", "1")
        rank, size, local_rank = (int(os.environ[name]) for name in names)
        launch = Launch(rank, size, local_rank, int(re.split("[(,]", on_node)[0]))  # Slurm writes 4(x2),3
        return launch if size > 1 or names[0] == "RANK" else None
    return None


def is_main_rank() -> bool:
    return (find_launch() or Launch()).rank == 0


def name_ranks(ranks: Sequence[int]) -> str:
    """For the start of a sentence."""
    return f"Rank{'s' * (len(ranks) > 1)} {', '.join(map(str, ranks))}"


def attempts() -> dict[str, str]:
    """For each job that may start this command again, a name that lasts, and one for the present attempt."""
    found = {}
    if job := os.environ.get("SLURM_JOB_ID"):
        found[f"slurm {job}"] = os.environ.get("SLURM_RESTART_COUNT", "0")
    # torchrun's run id is often "none", but each torchrun makes a folder of its own for its workers' errors.
    if errors := os.environ.get("TORCHELASTIC_ERROR_FILE"):
        # It starts each worker in a new session, and does not count a restart for a node that joins.
        attempt = f"{os.environ.get('TORCHELASTIC_RESTART_COUNT')} {os.getsid(0)}"
        found[f"torchrun {errors.rpartition('attempt_')[0] or errors}"] = attempt
    return found


def rendezvous(launch: Launch) -> dict[str, str]:
    """What torch and DeepSpeed read to meet the other ranks. It lacks an address where only MPI knows one."""
    found = {"MASTER_PORT": str(29500 + int(os.environ.get("SLURM_JOB_ID", "0")) % 3000)}  # jobs share nodes
    if launch.local_size == launch.size:
        found["MASTER_ADDR"] = "127.0.0.1"
    elif os.environ.get("SLURM_STEP_NUM_TASKS") == str(launch.size):
        hosts = os.environ["SLURM_STEP_NODELIST"]  # such as gpu[07-09,12],big1
        found["MASTER_ADDR"] = re.sub(r"\[(\d+).*?\]", r"\1", hosts).split(",")[0]
    found |= {name: os.environ[name] for name in ("MASTER_ADDR", "MASTER_PORT") if name in os.environ}
    names = ("RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_SIZE")
    return found | dict(zip(names, map(str, astuple(launch)), strict=True))
