"""The stand-in for vLLM in a process of its own, and short runs against it."""

import socket
import time
from contextlib import suppress

import httpx
import psutil

from benchmarks.serving.stand_in import serve
from tests.helpers import configure, function
from tests.processes import FORKS, PATIENCE_SECONDS

FLAGS = ["--generation-config", "vllm", "--logprobs-mode", "processed_logprobs", "--enable-lora"]
ENVIRONMENT = {"VLLM_SERVER_DEV_MODE": "1", "VLLM_ALLOW_RUNTIME_LORA_UPDATING": "1"}
SMALL = (
    function("kind_words"),
    "algorithm=grpo",
    "group.size=4",
    "train.batch_size=8",
    "generation.max_answer_tokens=10",
    "guards.probe_answers=8",
    "vllm.for_judge=false",
)


def _serve(arguments):
    import torch

    torch.set_num_threads(1)
    serve(arguments)


def servers_of(folder):
    """The processes that a run has started, by the log that they write to."""
    found = []
    for process in psutil.process_iter(["cmdline"]):
        with suppress(psutil.Error):
            is_server = "serve" in (process.info["cmdline"] or ())
            if is_server and str(folder / "vllm.log") in [file.path for file in process.open_files()]:
                found.append(process)
    return found


class Server:
    def __init__(self, model):
        with socket.create_server(("127.0.0.1", 0)) as spare:
            port = spare.getsockname()[1]
        self.url = f"http://127.0.0.1:{port}"
        self._http = httpx.Client(base_url=self.url, trust_env=False, timeout=PATIENCE_SECONDS)
        self._process = FORKS.Process(
            target=_serve, args=(["serve", str(model), "--port", str(port)],), daemon=True
        )
        self._process.start()
        while self._process.is_alive():
            with suppress(httpx.ConnectError):
                self.restart(model)
                break
            time.sleep(0.1)

    def restart(self, model, *flags, usual=FLAGS, environment=ENVIRONMENT):
        self.set(arguments=["serve", str(model), *usual, *flags], environment=environment)

    def set(self, **faults):
        return self._http.post("/stand_in", json=faults).json()

    def asked(self, path):
        return [body for asked, body in self.set()["asked"] if asked == path]

    def config(self, world, folder, *overrides):
        return configure(world, folder, *SMALL, f"generation.url={self.url}", *overrides)

    def kill(self):
        self._process.kill()
        self._process.join()
        self._http.close()
