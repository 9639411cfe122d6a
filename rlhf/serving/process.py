"""A server that the run starts: on the loopback address, and gone when the run is, however that ends."""

import os
import re
import shlex
import shutil
import signal
import socket
import subprocess
from contextlib import suppress
from pathlib import Path

from rlhf.core.errors import ServerError

LOOPBACK = "127.0.0.1"
_SECONDS_TO_END = 10
_LOG_LINES = 12
_KEEPER = """
exec 3<&0
(trap '' TERM; read -r _ <&3; kill -KILL 0) &
exec "$@" </dev/null 3<&-
"""
"""The pipe on its input closes when this process ends, also by SIGKILL. That ends the server's group."""
_NOT_INHERITED = re.compile(
    r"(LOCAL_|GROUP_|ROLE_|CROSS_)?(RANK|WORLD_SIZE|SIZE)|MASTER_.*|TORCHELASTIC_.*|PYTORCH_.*ALLOC_CONF"
)
"""The server is no rank of this run, and its sleep mode needs torch's usual allocator."""
_ON_THIS_MACHINE = {
    "VLLM_HOST_IP": LOOPBACK,
    "GLOO_SOCKET_IFNAME": "lo",
    "NCCL_SOCKET_IFNAME": "lo",
    "VLLM_NO_USAGE_STATS": "1",
}


class ServerProcess:
    def __init__(self, command: str, arguments: list[str], environment: dict[str, str], log: Path) -> None:
        program, *words = shlex.split(command)
        program = str(Path(program).expanduser())
        if not (path := shutil.which(program)):
            raise ServerError(
                f"vllm.command: there is no program '{program}'. Install vLLM, here or in an environment of "
                "its own, and give the path of its `vllm`; or set generation.url to a running server."
            )
        port = _free_port()
        self.address, self._log = f"http://{LOOPBACK}:{port}", log
        self._command = [program, *words, "serve", *arguments, "--host", LOOPBACK, "--port", str(port)]
        inherited = {name: value for name, value in os.environ.items() if not _NOT_INHERITED.fullmatch(name)}
        # It compiles kernels with tools from its own environment, such as ninja.
        inherited["PATH"] = os.pathsep.join([str(Path(path).absolute().parent), *os.get_exec_path()])
        self._environment = inherited | environment | _ON_THIS_MACHINE
        self._process: subprocess.Popen[bytes] | None = None

    def start(self) -> None:
        self.stop()
        with self._log.open("a") as log:
            print(shlex.join(self._command), file=log, flush=True)
            self._process = subprocess.Popen(
                ["sh", "-c", _KEEPER, "sh", *self._command],
                env=self._environment,
                stdin=subprocess.PIPE,
                stdout=log,
                stderr=log,
                start_new_session=True,  # Ctrl-C is for the run, which has a step to finish
            )

    def require_running(self) -> None:
        if self._process and (status := self._process.poll()) is not None:
            log = self._log.read_text(errors="replace")
            lines = log.splitlines()[-_LOG_LINES:]
            if "does not support LoRA" in log:
                lines.append("vLLM cannot put an adapter on this model. Set vllm.as_adapter=false.")
            raise ServerError("\n  ".join([f"vLLM ended with status {status}. {self._log} ends:", *lines]))

    def stop(self) -> None:
        process, self._process = self._process, None
        if process is None:
            return
        with suppress(ProcessLookupError, subprocess.TimeoutExpired):
            os.killpg(process.pid, signal.SIGTERM)
            process.wait(_SECONDS_TO_END)
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)  # its workers too
        process.communicate()


def _free_port() -> int:
    with socket.create_server((LOOPBACK, 0)) as listener:
        return int(listener.getsockname()[1])
