"""The settings of `generation.engine: vllm`."""

from typing import Annotated, Literal

from pydantic import Field, field_validator

from rlhf.config.section import Section


class VLLMConfig(Section):
    command: str = Field(default="vllm", pattern=r"\S")
    """The program that the run starts, which may lie in another environment."""
    arguments: list[str] = Field(default_factory=list)
    """More flags for `vllm serve`, as in `[--enforce-eager]`."""
    gpus: list[Annotated[str, Field(pattern=r"^\d+(,\d+)*$")]] = Field(default_factory=list)
    """One server is started for each entry, on those GPUs alone, as in `[6, 7]` or `["6,7"]`.
    Default: one on the GPU of each rank of the first node."""
    memory_share: float | None = Field(default=None, gt=0, lt=1)
    """Of a GPU's memory, for a server that is started. Default: 0.3 beside a rank, else 0.9."""
    sleep: bool | None = None
    """Have the server free its GPU between batches. Default: if it shares one and samples nothing ahead."""
    as_adapter: bool = True
    """Under LoRA, send only the adapter. `false` sends merged weights, for a model that vLLM cannot adapt."""
    transfer: Literal["disk", "nccl"] = "disk"
    """How [whole weights](vllm.md#weights) reach the server. An adapter always goes by disk."""
    folder: str | None = None
    """Where weights are put for the server, which must see the same path. Default: in the run's folder."""
    for_judge: bool | None = None
    """Also sample probes and evaluations there. Default: [where that is faster](vllm.md#the-judge)."""
    max_weight: float | None = Field(default=2.0, ge=1)
    """The bound on [importance weights](vllm.md#the-correction). `null` turns the correction off, and takes
    the server's log-probabilities for the actor's."""
    tolerance: float | None = Field(default=None, gt=0)
    """How far the server's log-probabilities may lie from the actor's, in mean nats a token.
    Default: 0.02 if both compute in fp32, else 0.2."""
    timeout: float = Field(default=1800.0, gt=0)
    """Seconds to wait for a reply. It has to cover a whole batch."""
    start_timeout: float = Field(default=900.0, gt=0)
    """Seconds to wait for a server to come up, or to come back."""
    retries: int = Field(default=2, ge=0)
    """Further attempts at a batch. After the last the run is saved, and ends."""

    @field_validator("arguments")
    @classmethod
    def _holds_no_address_or_key(cls, arguments: list[str]) -> list[str]:
        flags = {each.partition("=")[0].replace("_", "-") for each in arguments}
        if keys := flags & {"--api-key", "--hf-token"}:
            raise ValueError(
                f"a run stores and logs its settings, so remove {min(keys)}. Put the key in VLLM_API_KEY or "
                "HF_TOKEN"
            )
        if taken := flags & {"--host", "--port", "--uds"}:
            raise ValueError(
                f"the run chooses its server's address, so remove {min(taken)}. For another address, start "
                "the server yourself and set generation.url"
            )
        return arguments
