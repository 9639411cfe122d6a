"""As much of vLLM's protocol as the trainer uses, in plain transformers and with none of our own code.

python -m benchmarks.serving.stand_in serve MODEL --port N [vLLM's flags]

It has one endpoint more, /stand_in, which sets its `Faults` and returns what it has been asked so far.
`benchmarks.serving.conformance` holds it to the real server.
"""

import argparse
import base64
import copy
import json
import os
import sys
import time
from dataclasses import dataclass, field, replace
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from threading import Event, Lock
from typing import Any

import torch
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer
from transformers.utils import logging


class Refusal(Exception):
    def __init__(self, status: int, message: str) -> None:
        self.status, self.message = status, message


@dataclass
class Faults:
    version: str = "0.32.0"
    logit_bias: list[float] = field(default_factory=list)
    """Added to the first logits: it then samples from another distribution, and says so truly."""
    dropped_updates: int = 0
    """So many of the next updates are accepted, and not made."""
    wrong: list[str] = field(default_factory=list)
    """What befalls each of the next requests for answers: `hang`, `garble`, `cut`, `misreport` or `error`."""
    seconds: float = 0.0
    """That a request for answers takes."""


def flags_of(arguments: list[str]) -> argparse.Namespace:
    parser = argparse.ArgumentParser()
    parser.add_argument("command", choices=["serve"])
    parser.add_argument("model")
    parser.add_argument("--host", default="127.0.0.1")
    parser.add_argument("--generation-config", default="auto")
    parser.add_argument("--logprobs-mode", default="raw_logprobs")
    parser.add_argument("--dtype", default="float32")
    parser.add_argument("--weight-transfer-config", type=json.loads)
    for name, default in {
        "port": 8000,
        "max-model-len": 128,
        "max-lora-rank": 16,
        "data-parallel-size": 1,
    }.items():
        parser.add_argument(f"--{name}", type=int, default=default)
    for name in ("enable-lora", "enable-sleep-mode", "enforce-eager"):
        parser.add_argument(f"--{name}", action="store_true")
    return parser.parse_args(arguments)


class StandIn:
    def __init__(self, arguments: list[str]) -> None:
        self._lock, self._running = Lock(), set[Event]()
        self._start(arguments, dict(os.environ))

    def reply(self, path: str, body: dict[str, Any]) -> Any:
        for_adapters = {"/v1/load_lora_adapter": self._load, "/v1/unload_lora_adapter": self._unload}
        for_developers = {
            "/server_info": self._info,
            "/collective_rpc": self._reload,
            "/reset_prefix_cache": lambda _: {"success": not self._running},
            "/abort_requests": lambda _: [aborted.set() for aborted in list(self._running)],
            "/get_world_size": lambda _: {"world_size": 1},
            "/init_weight_transfer_engine": lambda body: setattr(self, "_group", body["init_info"]),
            "/shutdown_weight_transfer_engine": lambda _: None,
            "/start_weight_update": lambda _: setattr(self, "_received", {}),
            "/update_weights": self._receive,
            "/finish_weight_update": self._take_received,
            "/sleep": lambda _: setattr(self, "_is_asleep", True),
            "/wake_up": lambda _: setattr(self, "_is_asleep", False),
        }
        routes = {
            "/health": lambda _: None,
            "/version": lambda _: {"version": self._faults.version},
            "/tokenize": lambda body: {
                "tokens": self._tokenizer.encode(body["prompt"], add_special_tokens=False)
            },
            "/v1/completions": self._complete,
            "/stand_in": self._control,
            **(for_developers if self._environment.get("VLLM_SERVER_DEV_MODE") else {}),
            **(for_adapters if self._takes_adapters else {}),
        }
        if path not in routes:
            raise Refusal(404, "Not Found")
        self._asked.append([path, body])
        return routes[path](body)

    @property
    def _takes_adapters(self) -> bool:
        return bool(self._environment.get("VLLM_ALLOW_RUNTIME_LORA_UPDATING"))

    def _start(self, arguments: list[str], environment: dict[str, str]) -> None:
        self._flags, self._environment = flags_of(arguments), environment
        self._tokenizer = AutoTokenizer.from_pretrained(self._flags.model)
        self._models = {self._flags.model: self._loaded(self._flags.model)}
        self._last_adapted = self._models[self._flags.model]
        self._faults, self._asked, self._is_asleep = Faults(), list[Any](), False

    def _loaded(self, location: str) -> Any:
        AutoConfig.from_pretrained(location)  # like vLLM, it does not take an adapter's folder for a model
        return AutoModelForCausalLM.from_pretrained(location, dtype=getattr(torch, self._flags.dtype))

    def _control(self, body: dict[str, Any]) -> Any:
        """With `arguments` and `environment`, it is as if started anew."""
        with self._lock:
            if "arguments" in body:
                self._start(body.pop("arguments"), body.pop("environment"))
            self._faults = replace(self._faults, **body)
        asked = [each for each in self._asked if each[0] != "/stand_in"]
        return {"asked": asked, "adapters": list(self._models)[1:], "is_asleep": self._is_asleep}

    def _info(self, _: Any) -> Any:
        flags = self._flags
        names = "logprobs_mode", "generation_config", "max_model_len", "enable_sleep_mode"
        model = {name: getattr(flags, name) for name in names}
        config = {
            "model_config": model | {"served_model_name": flags.model, "dtype": f"torch.{flags.dtype}"},
            "lora_config": {"max_lora_rank": flags.max_lora_rank} if flags.enable_lora else None,
            "weight_transfer_config": flags.weight_transfer_config,
            "parallel_config": {"data_parallel_size": flags.data_parallel_size},
        }
        return {"vllm_config": config, "vllm_env": {"VLLM_ALLOW_RUNTIME_LORA_UPDATING": self._takes_adapters}}

    def _drops_update(self) -> bool:
        self._faults.dropped_updates -= (drops := self._faults.dropped_updates > 0)
        return drops

    def _reload(self, body: dict[str, Any]) -> None:
        if not self._drops_update():
            with self._lock:
                self._models[self._flags.model] = self._loaded(body["kwargs"]["weights_path"])

    def _receive(self, body: dict[str, Any]) -> None:
        """A CPU has no NCCL. In its place the group's id names a pipe, which carries each tensor's bytes."""
        info, pipe = body["update_info"], Path(base64.b64decode(self._group["nccl_unique_id_b64"]).decode())
        for name, dtype, shape in zip(info["names"], info["dtype_names"], info["shapes"], strict=True):
            values = torch.frombuffer(bytearray(pipe.read_bytes()), dtype=getattr(torch, dtype))
            self._received[name] = values.view(shape)

    def _take_received(self, _: Any) -> None:
        unknown = (
            self._models[self._flags.model].load_state_dict(self._received, strict=False).unexpected_keys
        )
        if unknown:
            raise Refusal(500, f"There is no weight named {unknown[0]}.")

    def _load(self, body: dict[str, Any]) -> None:
        from peft import PeftModel

        if body["lora_name"] in self._models:
            raise Refusal(400, "The adapter has already been loaded.")
        if not Path(body["lora_path"]).is_dir():
            raise Refusal(404, "No adapter found.")
        if not self._drops_update():
            with self._lock:
                start = copy.deepcopy(self._models[self._flags.model])
                self._last_adapted = PeftModel.from_pretrained(start, body["lora_path"]).merge_and_unload()
        self._models[body["lora_name"]] = self._last_adapted

    def _unload(self, body: dict[str, Any]) -> None:
        if self._models.pop(body["lora_name"], None) is None:
            raise Refusal(404, "The adapter cannot be found.")

    @torch.no_grad()
    def _complete(self, request: dict[str, Any]) -> Any:
        if request["model"] not in self._models:
            raise Refusal(404, f"The model `{request['model']}` does not exist.")
        if len(request["prompt"]) + request["max_tokens"] > self._flags.max_model_len:
            raise Refusal(400, "This model's maximum context length is exceeded.")
        if self._is_asleep:
            raise Refusal(500, "It is asleep.")  # the real one would wait for ever
        model, prompt = self._models[request["model"]], request["prompt"]
        if "prompt_logprobs" in request:
            with self._lock:
                every = self._logits(model, [prompt])[0].log_softmax(-1)
            read = [{str(t): {"logprob": float(row[t])}} for row, t in zip(every, prompt[1:], strict=False)]
            return {"choices": [{"prompt_logprobs": [None, *read]}]}
        due = time.monotonic() + self._faults.seconds
        with self._lock:
            wrong = self._faults.wrong.pop(0) if self._faults.wrong else None
            choices = self._sample(model, request)
        self._running.add(aborted := Event())
        aborted.wait(60 if wrong == "hang" else max(0, due - time.monotonic()))
        self._running.remove(aborted)
        return _spoiled(choices, "cut" if aborted.is_set() else wrong)

    def _logits(self, model: Any, rows: list[list[int]]) -> torch.Tensor:
        logits, bias = model(torch.tensor(rows)).logits.float(), torch.tensor(self._faults.logit_bias)
        logits[..., : len(bias)] += bias
        return logits

    def _sample(self, model: Any, request: dict[str, Any]) -> list[dict[str, Any]]:
        count, prompt, least = request["n"], request["prompt"], request["min_tokens"]
        generators = [torch.Generator().manual_seed(request["seed"] + row) for row in range(count)]
        tokens, logprobs = ([list[Any]() for _ in range(count)] for _ in range(2))
        reasons: dict[int, str] = {}
        for position in range(request["max_tokens"]):
            if not (rows := [row for row in range(count) if row not in reasons]):
                break
            raw = self._logits(model, [prompt + tokens[row] for row in rows])[:, -1]
            processed = raw / (request["temperature"] or 1)
            if position < least:
                processed[:, [*request["stop_token_ids"], self._tokenizer.eos_token_id]] = -torch.inf
            reported = (processed if self._flags.logprobs_mode == "processed_logprobs" else raw).log_softmax(
                -1
            )
            for row, odds, said in zip(rows, processed.softmax(-1), reported, strict=True):
                token = int(
                    odds.multinomial(1, generator=generators[row])
                    if request["temperature"]
                    else odds.argmax()
                )
                tokens[row].append(token)
                logprobs[row].append(float(said[token]))
                if token in request["stop_token_ids"] or (
                    position >= least and self._stops(tokens[row], request)
                ):
                    reasons[row] = "stop"
        return [
            {
                "index": row,
                "prompt_token_ids": prompt,
                "token_ids": tokens[row],
                "logprobs": {"token_logprobs": logprobs[row]},
                "finish_reason": reasons.get(row, "length"),
            }
            for row in range(count)
        ]

    def _stops(self, tokens: list[int], request: dict[str, Any]) -> bool:
        """Whether the last token completes a stop string."""
        if not request["stop"]:
            return False
        before, text = self._tokenizer.batch_decode([tokens[:-1], tokens])
        return any(stop in text[max(0, len(before) - len(stop) + 1) :] for stop in request["stop"])


def _spoiled(choices: list[dict[str, Any]], wrong: str | None) -> Any:
    if wrong == "error":
        raise Refusal(500, "EngineCore encountered an issue.")
    if wrong == "cut":
        choices[0] |= {"token_ids": [], "logprobs": {"token_logprobs": []}, "finish_reason": "abort"}
    for choice in choices if wrong == "misreport" else ():
        choice["logprobs"]["token_logprobs"] = [each - 1 for each in choice["logprobs"]["token_logprobs"]]
    return {"choices": "?"} if wrong == "garble" else {"choices": choices}


def serve(arguments: list[str]) -> None:
    logging.disable_progress_bar()
    stand_in, flags = StandIn(arguments), flags_of(arguments)

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self) -> None:
            body = json.loads(self.rfile.read(int(self.headers.get("Content-Length", 0))) or "{}")
            try:
                status, reply = 200, stand_in.reply(self.path.partition("?")[0], body)
            except Refusal as refusal:
                status, reply = refusal.status, {"error": {"message": refusal.message}}
            self.send_response(status)
            self.end_headers()
            self.wfile.write(b"" if reply is None else json.dumps(reply).encode())

        do_GET = do_POST

        def log_message(self, *_: Any) -> None:
            """It would be a line for each request."""

    class Server(ThreadingHTTPServer):
        request_queue_size = 512

    Server((flags.host, flags.port), Handler).serve_forever()


if __name__ == "__main__":
    serve(sys.argv[1:])
