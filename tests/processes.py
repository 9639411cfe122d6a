"""The command in a real process, forked from one that has done the imports, which take most of the time."""

import multiprocessing
import os
import resource
import sys
import time

import psutil

from rlhf.cli import main

FORKS = multiprocessing.get_context("forkserver")
FORKS.set_forkserver_preload(
    ["rlhf.cli.commands", "rlhf.tasks.train", "transformers.models.opt.modeling_opt", "matplotlib.figure"]
)
PATIENCE_SECONDS = 300


class Command:
    def __init__(self, log, *arguments, stdout=None, spare_memory=None, **variables):
        """`stdout` is a path to write to in place of the log, or "closed" for a pipe that nobody reads."""
        self._log = log
        self._process = FORKS.Process(
            target=_run, args=(log, list(map(str, arguments)), stdout, spare_memory, variables), daemon=True
        )
        self._process.start()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self._process.kill()

    @property
    def output(self):
        return self._log.read_text() if self._log.exists() else ""

    def send(self, number):
        os.kill(self._process.pid, number)

    def wait_until_it_says(self, text):
        deadline = time.monotonic() + PATIENCE_SECONDS
        while text not in self.output:
            assert self._process.is_alive() and time.monotonic() < deadline, self.output
            time.sleep(0.05)

    def status(self):
        self._process.join(PATIENCE_SECONDS)
        return self._process.exitcode


def _run(log, arguments, stdout, spare_memory, variables):
    import torch

    torch.set_num_threads(1)
    os.environ.update({name: str(value) for name, value in variables.items()})
    logged = os.open(log, os.O_WRONLY | os.O_CREAT | os.O_APPEND)
    os.dup2(logged, 2)
    if stdout == "closed":
        reader, writer = os.pipe()
        os.close(reader)
    else:
        writer = os.open(stdout, os.O_WRONLY) if stdout else logged
    os.dup2(writer, 1)
    sys.stdout = os.fdopen(1, "w", closefd=False)  # the old one remembers what kind of file it had
    if spare_memory:
        resource.setrlimit(resource.RLIMIT_AS, (psutil.Process().memory_info().vms + spare_memory,) * 2)
    sys.argv[1:] = arguments
    main()
