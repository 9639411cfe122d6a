"""Chooses the engine, the device and the compute type."""

import os
from datetime import timedelta

import torch

from rlhf.config import Config
from rlhf.engine.base import Engine
from rlhf.engine.heap import keep_freed_memory
from rlhf.engine.plain import PlainEngine
from rlhf.engine.ranks import Ranks
from rlhf.errors import InputError
from rlhf.guards.precision import Device, describe_device

DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}


def start_engine(config: Config) -> tuple[Engine, list[str]]:
    """DeepSpeed under a launcher, else plain torch. The notes say what was corrected."""
    if "LOCAL_RANK" in os.environ and "WORLD_SIZE" in os.environ:
        return _start_deepspeed(config)
    engine, notes = plain_engine(config)
    if config.actor.zero_stage or config.critic.zero_stage:
        notes.append("zero_stage has no effect in one process: start with `deepspeed --module rlhf train`.")
    return engine, notes


def plain_engine(config: Config) -> tuple[Engine, list[str]]:
    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    dtype, notes = choose_dtype(config.train.dtype, describe_device(device), device.type != "cpu")
    if device.type == "cpu" and config.train.fast_path:
        keep_freed_memory()
    return PlainEngine(config.train, device, DTYPES[dtype]), notes


def choose_dtype(wanted: str, device: Device, supports_fp16: bool) -> tuple[str, list[str]]:
    if wanted == "auto":
        return "fp32" if device.kind == "cpu" else "bf16" if device.supports_bf16 else "fp16", []
    if wanted == "fp16" and not supports_fp16:
        return "fp32", [f"This device ({device.name or device.kind}) cannot run fp16: using fp32."]
    if wanted == "bf16" and device.kind != "cpu" and not device.supports_bf16:
        return "fp16", [f"{device.name} has no bf16: using fp16 with loss scaling and fp32 master weights."]
    return wanted, []


def _start_deepspeed(config: Config) -> tuple[Engine, list[str]]:
    try:
        import deepspeed
    except ImportError:
        raise InputError(
            'Several ranks need DeepSpeed. Install it from the checkout: pip install ".[deepspeed]"'
        ) from None
    from rlhf.engine.zero import DeepSpeedEngine

    accelerator = deepspeed.get_accelerator()
    device = torch.device("cpu")
    if accelerator.device_name() != "cpu":
        accelerator.set_device(int(os.environ["LOCAL_RANK"]))
        device = torch.device(accelerator.current_device_name())
    # Ranks wait for one another through a reward's retries and the writing of a checkpoint.
    deepspeed.init_distributed(timeout=timedelta(hours=2))
    ranks = Ranks(torch.distributed.get_rank(), torch.distributed.get_world_size())
    if config.train.batch_size < ranks.size:
        raise InputError(
            f"train.batch_size is {config.train.batch_size}, over all ranks, and there are {ranks.size} "
            "ranks. Give each at least one answer."
        )
    dtype, notes = choose_dtype(
        config.train.dtype, describe_device(device), bool(accelerator.is_fp16_supported())
    )
    if any(model.offload_optimizer and not model.zero_stage for model in (config.actor, config.critic)):
        notes.append("offload_optimizer has no effect at ZeRO stage 0: use stage 1, 2 or 3.")
    return DeepSpeedEngine(config.train, device, DTYPES[dtype], ranks), notes
