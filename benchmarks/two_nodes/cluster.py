"""Two network namespaces, joined to each other and to nothing else, and a torchrun on each."""

import os
import shlex
import signal
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import psutil

ADDRESSES = ("10.77.0.1", "10.77.0.2")
PATIENCE_SECONDS = 900
_WIRE = "wire"


class Node:
    """A launcher and its ranks."""

    def __init__(self, command: list[str], log: Path, variables: dict[str, str]) -> None:
        self._log = log
        with log.open("w") as output:
            self._process = subprocess.Popen(
                command, stdout=output, stderr=output, env=os.environ | variables
            )
        self._launcher, self._known = psutil.Process(self._process.pid), set[psutil.Process]()

    @property
    def output(self) -> str:
        return self._log.read_text()

    @property
    def errors(self) -> list[str]:
        return [line for line in self.output.splitlines() if line.startswith(("error: ", "[rank "))]

    @property
    def has_ended(self) -> bool:
        return self._process.poll() is not None

    def ranks(self) -> list[psutil.Process]:
        with suppress(psutil.NoSuchProcess):
            self._known.update(children := self._launcher.children())
            return children
        return []

    def signal_launcher(self, number: int) -> None:
        self._process.send_signal(number)

    def signal_all(self, number: int) -> None:
        self.ranks()
        for process in (self._launcher, *self._known):
            with suppress(psutil.NoSuchProcess):
                process.send_signal(number)

    def kill(self) -> None:
        self.signal_all(signal.SIGKILL)
        self._process.wait()

    def status(self) -> int:
        return self._process.wait(PATIENCE_SECONDS)


class Cluster:
    def __init__(self, names: list[str], folder: Path, cleanup: ExitStack) -> None:
        self._names, self._folder, self._cleanup = names, folder, cleanup

    def start(
        self,
        name: str,
        node: int,
        arguments: list[str],
        ranks: tuple[int, ...] = (2, 2),
        restarts: int = 0,
        hidden: Path | None = None,
    ) -> Node:
        """`ranks` has each node's number. The second node has a disk of its own in place of `hidden`."""
        torchrun = [
            sys.executable,
            "-m",
            "torch.distributed.run",
            f"--nnodes={len(ranks)}",
            f"--node-rank={node}",
        ]
        torchrun += [f"--nproc-per-node={ranks[node]}", f"--max-restarts={restarts}"]
        torchrun += [f"--master-addr={ADDRESSES[0]}", "--master-port=29500", "-m", "rlhf", *arguments]
        steps = [["hostname", f"node{node}"]]
        if hidden and node:
            (own := self._folder / "second-disk").mkdir(exist_ok=True)
            steps.append(["mount", "--bind", str(own), str(hidden)])
        script = " && ".join(map(shlex.join, [*steps, ["exec", *torchrun]]))
        command = [
            "ip",
            "netns",
            "exec",
            self._names[node],
            "unshare",
            "--uts",
            "--mount",
            "sh",
            "-c",
            script,
        ]
        variables = {"GLOO_SOCKET_IFNAME": _WIRE, "OMP_NUM_THREADS": "1", "CUDA_VISIBLE_DEVICES": ""}
        started = Node(command, self._folder / f"{name}.node{node}.log", variables)
        self._cleanup.callback(started.kill)
        return started


@contextmanager
def cluster(folder: Path) -> Iterator[Cluster]:
    def ip(*arguments: str) -> None:
        subprocess.run(["ip", *arguments], check=True)

    names = [f"rlhf-{os.getpid()}-{node}" for node in (0, 1)]
    with ExitStack() as cleanup:
        for name in names:
            ip("netns", "add", name)
            cleanup.callback(ip, "netns", "delete", name)
        ip("-n", names[0], "link", "add", _WIRE, "type", "veth", "peer", "name", _WIRE, "netns", names[1])
        for name, address in zip(names, ADDRESSES, strict=True):
            ip("-n", name, "address", "add", f"{address}/24", "dev", _WIRE)
            for device in (_WIRE, "lo"):
                ip("-n", name, "link", "set", device, "up")
        yield Cluster(names, folder, cleanup)


def wait_until(condition: Callable[[], object], *nodes: Node) -> float:
    """The seconds that it took. Every one of `nodes` has to last that long."""
    start = time.monotonic()
    while not condition():
        for node in nodes:
            if node.has_ended and not condition():
                raise RuntimeError(f"A node ended early:\n{node.output[-3000:]}")
        if time.monotonic() - start > PATIENCE_SECONDS:
            raise TimeoutError(f"Nothing happened for {PATIENCE_SECONDS} s.")
        time.sleep(0.05)
    return time.monotonic() - start
