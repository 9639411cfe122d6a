"""Chooses the engine, the device and the compute type."""

import atexit
import logging
import os
import sys
from datetime import timedelta
from importlib.util import find_spec
from pathlib import Path

import torch
from transformers import PreTrainedConfig

from rlhf.config import Config
from rlhf.config.held import Held
from rlhf.config.paths import anchored
from rlhf.core.errors import InputError
from rlhf.core.launcher import Launch, find_launch, rendezvous
from rlhf.engine.base import Engine
from rlhf.engine.cpu.heap import keep_freed_memory
from rlhf.engine.device import Device, describe_device, require_kernels, unused_gpu_warning
from rlhf.engine.meeting import init_method
from rlhf.engine.plain import PlainEngine
from rlhf.engine.ranks import Ranks

DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}
_WIDTH_FOR_BF16 = 512
"""On a CPU a narrower model's step is not mostly matrix products, and casting would only add to it."""


def start_engine(config: Config) -> tuple[Engine, list[str]]:
    """DeepSpeed under a launcher, else plain torch. The notes say what runs, and what was corrected."""
    if launch := find_launch():
        return _start_deepspeed(config, launch)
    engine, notes = plain_engine(config)
    if any(model.zero_stage for model in config.learners.values()):
        notes.append("zero_stage has no effect in one process: start with `deepspeed --module rlhf train`.")
    return engine, notes


def plain_engine(config: Config) -> tuple[Engine, list[str]]:
    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    dtype, notes = _prepare(config, device, device.type != "cpu", "one process")
    if device.type == "cpu" and config.train.fast_path:
        keep_freed_memory()
    return PlainEngine(config.train, device, dtype), notes


def choose_dtype(
    wanted: str, device: Device, supports_fp16: bool, suits_bf16: bool = False
) -> tuple[str, list[str]]:
    if wanted == "auto" and device.kind == "cpu":
        return "bf16" if device.bf16_instructions and suits_bf16 else "fp32", []
    if wanted == "auto":
        return "bf16" if device.supports_bf16 else "fp16", []
    if wanted == "fp16" and not supports_fp16:
        return "fp32", [f"This device ({device.name or device.kind}) cannot run fp16: using fp32."]
    if wanted == "bf16" and device.kind != "cpu" and not device.supports_bf16:
        return "fp16", [f"{device.name} has no bf16: using fp16 with loss scaling and fp32 master weights."]
    return wanted, []


def _prepare(
    config: Config, device: torch.device, supports_fp16: bool, processes: str
) -> tuple[torch.dtype, list[str]]:
    described = describe_device(device)
    require_kernels(described, torch.cuda.get_arch_list())
    if device.type == "cpu" and (warning := unused_gpu_warning()):
        logging.getLogger("rlhf").warning(warning)  # unlike a note, it shows in a caller's program too
    suits_bf16 = config.train.dtype == "auto" and described.bf16_instructions and _suits_bf16(config)
    dtype, notes = choose_dtype(config.train.dtype, described, supports_fp16, suits_bf16)
    where = "the CPU" if device.type == "cpu" else described
    return DTYPES[dtype], [*notes, f"Running on {where} in {dtype}, {processes}."]


def _suits_bf16(config: Config) -> bool:
    """On a CPU. What is wrong with a model is told when it is loaded."""
    config = anchored(config, [Path.cwd()])
    model = config.reward.model if config.task == "reward" else config.actor.model
    try:
        if isinstance(model, Held):
            shape = model.given.config.to_dict()
        else:
            shape = PreTrainedConfig.get_config_dict(str(model))[0]
        shape = shape.get("text_config") or shape
        # GPT-2's logits lie near -60, where bf16 moves in steps of a quarter of a nat.
        return shape.get("model_type") != "gpt2" and int(shape.get("hidden_size") or 0) >= _WIDTH_FOR_BF16
    except (OSError, ValueError, TypeError, AttributeError):
        return False


def _start_deepspeed(config: Config, launch: Launch) -> tuple[Engine, list[str]]:
    try:
        import deepspeed
    except ImportError:
        raise InputError(
            'Several ranks need DeepSpeed. Install it from the checkout: pip install ".[deepspeed]"'
        ) from None
    from rlhf.engine.zero import DeepSpeedEngine

    os.environ.update(rendezvous(launch))
    accelerator = deepspeed.get_accelerator()
    device = torch.device("cpu")
    if accelerator.device_name() != "cpu":
        # A scheduler may show each rank only its own card.
        os.environ["LOCAL_RANK"] = str(launch.local_rank if accelerator.device_count() > 1 else 0)
        accelerator.set_device(int(os.environ["LOCAL_RANK"]))
        device = torch.device(accelerator.current_device_name())
    processes = f"{launch.size} DeepSpeed rank{'s' * (launch.size > 1)}"
    dtype, notes = _prepare(config, device, bool(accelerator.is_fp16_supported()), processes)
    if not torch.distributed.is_initialized():  # else the group is the caller's, or an earlier run's
        if "MASTER_ADDR" not in os.environ and not find_spec("mpi4py"):
            raise InputError(
                "Ranks on several nodes need the first node's address. Pass MASTER_ADDR to every rank, as "
                "with a line MASTER_ADDR=HOST in .deepspeed_env, or let MPI find it: pip install mpi4py"
            )
        atexit.register(_destroy_group)
    limit = config.train.rank_timeout
    # Live ranks wait for one another through a reward's retries and the writing of a checkpoint.
    deepspeed.init_distributed(
        timeout=timedelta(seconds=max(7200, 2 * limit)), init_method=init_method(limit)
    )
    ranks = Ranks(torch.distributed.get_rank(), torch.distributed.get_world_size())
    if config.train.batch_size < ranks.size:
        raise InputError(
            f"train.batch_size is {config.train.batch_size}, over all ranks, and there are {ranks.size} "
            "ranks. Give each at least one answer."
        )
    if any(model.offload_optimizer and not model.zero_stage for model in config.learners.values()):
        notes.append("offload_optimizer has no effect at ZeRO stage 0: use stage 1, 2 or 3.")
    return DeepSpeedEngine(config.train, device, dtype, ranks), notes


def _destroy_group() -> None:
    """Not after a crash: NCCL may wait for the other ranks, which the launcher ends only after this one."""
    if torch.distributed.is_initialized() and not hasattr(sys, "last_value"):
        from deepspeed import comm

        comm.destroy_process_group()
