"""Ranks that die, freeze, dawdle or come back: real processes with Gloo, around a store that outlives them.

`python -m benchmarks.two_nodes` does the same to whole runs, under torchrun.
"""

import multiprocessing
import os
import re
import signal
import socket
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from functools import partial

import pytest
import torch.distributed as dist

import rlhf
from rlhf.cli.status import exit_status
from rlhf.core import signals
from rlhf.core.errors import InputError, RankLost
from rlhf.core.launcher import Launch
from rlhf.engine import watch
from rlhf.engine.meeting import init_method, meet
from rlhf.engine.ranks import Ranks
from rlhf.engine.relay import relaying
from rlhf.loop.running import minding_ranks
from rlhf.tasks.pipeline import run_first_stages
from tests.processes import Command
from tests.stages.helpers import Listener, stage_config, write_pairs

FORKS = multiprocessing.get_context("forkserver")
PATIENCE_SECONDS = 60


def hold_store(ports):
    listener = socket.create_server(("127.0.0.1", 0))
    port = listener.getsockname()[1]
    store = dist.TCPStore("127.0.0.1", port, is_master=True, master_listen_fd=listener.detach())
    ports.put(store.port)
    time.sleep(10 * PATIENCE_SECONDS)


def be_rank(work, folder, rank, size, port, limit):
    os.environ.update(RANK=str(rank), LOCAL_RANK="0", WORLD_SIZE=str(size), GLOO_SOCKET_IFNAME="lo")
    os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT=str(port), TORCHELASTIC_USE_AGENT_STORE="True")
    os.dup2(os.open(folder / "log", os.O_WRONLY | os.O_CREAT | os.O_APPEND), 2)
    watch.BEAT_SECONDS, watch.SECONDS_AFTER_A_SIGNAL = 0.15, 1.0
    dist.init_process_group("gloo", init_method(limit))
    ranks = Ranks(rank, size)

    def command():
        with (
            minding_ranks(folder, ranks, limit),
            signals.catching_signals() as numbers,
            relaying(numbers, ranks),
        ):
            ranks.gather(None)
            return work(ranks, folder) or 0

    status = exit_status(command)
    sys.stderr.flush()
    os._exit(status)


class Job:
    def __init__(self, folder, cleanup):
        self.folder, self._cleanup, ports = folder, cleanup, FORKS.SimpleQueue()
        self.store = self._start(hold_store, ports)
        self._port = ports.get()
        (folder / "metrics.jsonl").write_text('{"step": 1, "reward": 0.5}\n')

    def _start(self, target, *arguments):
        process = FORKS.Process(target=target, args=arguments, daemon=True)
        process.start()
        self._cleanup.callback(process.kill)
        return process

    def attempt(self, work, size=2, limit=1000.0):
        return [
            self._start(be_rank, work, self.folder, rank, size, self._port, limit) for rank in range(size)
        ]

    @property
    def log(self):
        """Without torch's warnings, which the command turns off before it imports torch."""
        return re.sub(r"(?m)^\[W\d+ .*\n", "", (self.folder / "log").read_text())

    def wait_until_stalled(self):
        deadline = time.monotonic() + PATIENCE_SECONDS
        while (report := rlhf.report(self.folder))["verdict"] != "stalled":
            assert time.monotonic() < deadline, report
            time.sleep(0.1)
        return report["summary"]


@pytest.fixture
def job(tmp_path):
    with ExitStack() as cleanup:
        yield Job(tmp_path, cleanup)


def statuses(processes):
    for process in processes:
        process.join(PATIENCE_SECONDS)
    return [process.exitcode for process in processes]


def last_rank_gets(number, ranks, folder):
    if ranks.rank == ranks.size - 1:
        time.sleep(0.3)
        signal.raise_signal(number)
    ranks.gather(None)


@pytest.mark.parametrize(
    ("number", "limit", "state"), [(signal.SIGSTOP, 1.5, "silent for"), (signal.SIGKILL, 1000, "gone")]
)
def test_a_frozen_or_killed_rank_is_named_once_and_the_others_end(job, number, limit, state):
    assert statuses(job.attempt(partial(last_rank_gets, number), 3, limit)[:2]) == [1, 1], job.log
    (message,) = job.log.splitlines()
    assert message.startswith(f"error: Rank 2 on {socket.gethostname()}: {state}")
    assert job.wait_until_stalled().startswith(message.removeprefix("error: "))


def first_node_freezes(store_pid, ranks, folder):
    if ranks.is_main:
        time.sleep(0.6)
        os.kill(store_pid, signal.SIGSTOP)
        (folder / "frozen").touch()
        signal.raise_signal(signal.SIGSTOP)
    ranks.gather(None)


def test_sigterm_ends_a_rank_whose_first_node_is_frozen_and_the_report_says_stalled(job):
    _, other = job.attempt(partial(first_node_freezes, job.store.pid))
    while not (job.folder / "frozen").exists():
        assert other.is_alive(), job.log
        time.sleep(0.05)
    other.terminate()
    assert statuses([other]) == [1] and "Rank 0 on" in job.log
    assert rlhf.report(job.folder)["verdict"] == "healthy"
    os.utime(job.folder / ".pulse.json", (time.time() - 100,) * 2)
    assert "no sign of life for 0:01:4" in job.wait_until_stalled()


def rank_one_dawdles(ranks, folder):
    while ranks.rank == 1 and not (folder / "go on").exists():
        time.sleep(0.05)
    ranks.gather(None)


def test_a_rank_that_is_only_slow_is_named_and_waited_for(job):
    ranks = job.attempt(rank_one_dawdles, limit=1.5)
    assert job.wait_until_stalled().startswith(f"Rank 1 on {socket.gethostname()}: alive")
    (job.folder / "go on").touch()
    assert statuses(ranks) == [0, 0], job.log
    assert rlhf.report(job.folder)["verdict"] == "healthy"


def signals_heard(number, ranks, folder):
    if number and ranks.is_main:
        signal.raise_signal(number)
    deadline = time.monotonic() + (PATIENCE_SECONDS if number else 0.6)
    while not signals.caught and time.monotonic() < deadline:
        time.sleep(0.05)
    return sum(ranks.gather(len(signals.caught)))


def test_a_restart_meets_again_and_hears_nothing_of_the_last_attempts_signal(job):
    assert statuses(job.attempt(partial(signals_heard, signal.SIGTERM))) == [2, 2], job.log
    assert statuses(job.attempt(partial(signals_heard, 0))) == [0, 0], job.log


def test_an_attempt_sees_no_earlier_ones_keys_and_names_who_is_missing():
    store = dist.HashStore()
    with ThreadPoolExecutor(3) as pool:
        first, second = (
            list(pool.map(lambda rank: meet(store, Launch(rank, 3), 30), range(3))) for _ in "12"
        )
    first[0].set("address", "old")
    assert all(part.check(["address"]) for part in first) and not any(
        part.check(["address"]) for part in second
    )
    with pytest.raises(RankLost, match="Ranks 1, 2 did not join"):
        meet(store, Launch(0, 3), 0.2)


def pipeline_on_two_disks(ranks, folder):
    own = folder / f"disk{ranks.rank}"
    own.mkdir()
    config = stage_config("pipeline", "model", write_pairs(own / "pairs.jsonl"), own)
    run_first_stages(config, own, ranks, Listener(), lambda _: sys.exit("A stage began."))


def test_a_pipeline_with_no_shared_disk_is_refused_before_its_first_stage(job):
    assert statuses(job.attempt(pipeline_on_two_disks)) == [2, 2], job.log
    assert job.log.count("Rank 1 cannot see the first node's") == 2


def rank_one_lacks_a_file(ranks, folder):
    def read():
        if ranks.rank == 1:
            raise InputError("There is no such file.")

    ranks.together(read)


def test_an_error_that_all_ranks_raise_says_whose_it_was(job):
    assert statuses(job.attempt(rank_one_lacks_a_file)) == [2, 2], job.log
    assert (
        f"error: There is no such file. (That was rank 1, on {socket.gethostname()}.)" in job.log.splitlines()
    )


def test_a_rank_that_fails_before_it_meets_the_others_says_why(tmp_path):
    launch = {"RANK": 2, "WORLD_SIZE": 4, "LOCAL_RANK": 0}
    with Command(tmp_path / "log", "train", tmp_path / "absent.yaml", **launch) as run:
        assert run.status() == 2
    assert run.output.startswith("[rank 2 on ") and "absent.yaml" in run.output
