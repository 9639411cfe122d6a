"""What a run needs of a server: as the flags to start one with, and as checks of one that is running."""

import json
import re
from dataclasses import dataclass
from typing import Any

from rlhf.core.errors import ServerError
from rlhf.serving.client import Client

_ADAPTER_RANKS = (8, 16, 32, 64, 128, 256, 320, 512)
"""Those that --max-lora-rank takes."""
_OLDEST, _OLDEST_FOR_NCCL = (0, 16), (0, 32)
_TOKENIZER_SAMPLE = "A tokenizer's own way:\n 12,345 naïve words, 文字 and  spaces."
_LOGPROBS = "--logprobs-mode processed_logprobs"
_RUNTIME_ADAPTERS = "VLLM_ALLOW_RUNTIME_LORA_UPDATING"


@dataclass(frozen=True)
class Needs:
    model: str
    length: int
    """Of the longest prompt with its longest answer."""
    adapter_rank: int
    """0 if weights are sent whole."""
    nccl: bool
    sleep: bool

    @property
    def flags(self) -> list[str]:
        flags = ["--generation-config", "vllm", *_LOGPROBS.split(), "--max-model-len", str(self.length)]
        if self.adapter_rank:
            flags += ["--enable-lora", "--max-lora-rank", str(self._max_rank)]
        if self.nccl:
            flags += ["--weight-transfer-config", json.dumps({"backend": "nccl"})]
        if self.sleep:
            flags.append("--enable-sleep-mode")
        return flags

    @property
    def environment(self) -> dict[str, str]:
        return {"VLLM_SERVER_DEV_MODE": "1"} | ({_RUNTIME_ADAPTERS: "1"} if self.adapter_rank else {})

    @property
    def _max_rank(self) -> int:
        return next((rank for rank in _ADAPTER_RANKS if rank >= self.adapter_rank), self.adapter_rank)

    def check(self, client: Client, tokenizer: Any) -> dict[str, Any]:
        """Names all that is wrong at once, since a restart takes minutes. Returns the model's settings."""
        with client.reading():
            version, oldest = client.get("/version").json()["version"], self._oldest_version
            if tuple(map(int, re.findall(r"\d+", version)[:2])) < oldest:
                needed = ".".join(map(str, oldest))
                raise ServerError(f"{client.name} is version {version}. Install vLLM {needed} or later.")
            info = client.get("/server_info", config_format="json").json()
            mends = self._mends(info["vllm_config"], info["vllm_env"])
            theirs = client.post("/tokenize", prompt=_TOKENIZER_SAMPLE, add_special_tokens=False).json()
            if theirs["tokens"] != tokenizer.encode(_TOKENIZER_SAMPLE, add_special_tokens=False):
                mends[f"`vllm serve {self.model}` and no --tokenizer"] = "its tokenizer is not the actor's"
        if mends:
            lines = "".join(f"\n  {flag}: {problem}" for flag, problem in mends.items())
            raise ServerError(f"{client.name} does not fit this run. Start it with:{lines}")
        return info["vllm_config"]["model_config"]

    @property
    def _oldest_version(self) -> tuple[int, int]:
        return _OLDEST_FOR_NCCL if self.nccl else _OLDEST

    def _mends(self, config: dict[str, Any], environment: dict[str, Any]) -> dict[str, str]:
        """Each problem, by the flag that mends it."""
        model, mends = config["model_config"], {}
        if model["logprobs_mode"] != "processed_logprobs":
            mends[_LOGPROBS] = "its log-probabilities are not those that it samples from"
        if model["generation_config"] != "vllm":
            mends["--generation-config vllm"] = "it applies the model's own sampling settings"
        if model["max_model_len"] < self.length:
            mends[f"--max-model-len {self.length}"] = f"it stops at {model['max_model_len']} tokens"
        if self.sleep and not model["enable_sleep_mode"]:
            mends["--enable-sleep-mode"] = "vllm.sleep is on"
        if self.nccl and (config["weight_transfer_config"] or {}).get("backend") != "nccl":
            mends["""--weight-transfer-config '{"backend": "nccl"}'"""] = "vllm.transfer is nccl"
        if not self.adapter_rank:
            return mends
        if (config["lora_config"] or {}).get("max_lora_rank", 0) < self.adapter_rank:
            flags = f"--enable-lora --max-lora-rank {self._max_rank}"
            mends[flags] = f"it takes no adapter of rank {self.adapter_rank}"
        if not environment[_RUNTIME_ADAPTERS]:
            mends[f"{_RUNTIME_ADAPTERS}=1"] = "it loads no adapter while it runs"
        if config["parallel_config"]["data_parallel_size"] > 1:
            problem = "an adapter may reach only one replica. List several servers in generation.url"
            mends["--data-parallel-size 1"] = problem
        return mends
