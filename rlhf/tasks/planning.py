"""What a run needs of a machine, this one or another, and which settings would make it fit."""

import math
import re
from collections.abc import Callable, Iterator
from dataclasses import asdict, dataclass
from itertools import accumulate
from typing import Any

import psutil
import torch

from rlhf.config import Config, with_overrides
from rlhf.core.errors import InputError
from rlhf.core.findings import Finding
from rlhf.core.launcher import find_launch
from rlhf.engine.base import Engine
from rlhf.engine.plain import MICRO_BATCH_TOKENS
from rlhf.engine.start import DTYPES
from rlhf.models import files
from rlhf.models.memory import (
    GB,
    MemoryEstimate,
    estimate_host_gb,
    estimate_memory,
    learners_of,
    longest_example,
    rewards_of,
)
from rlhf.tasks.inputs import Inputs, disk_needed

_USABLE_SHARE = 0.9
"""The rest goes to the CUDA context, communication buffers and fragmentation."""
_NAME = re.compile(r"(?:(?:([1-9]\d*)x)?([1-9]\d*)x)?([1-9]\d*)GB", re.IGNORECASE)


@dataclass(frozen=True)
class Machine:
    device_gb: float
    dtype: torch.dtype
    ranks: int = 1
    """Over all nodes."""
    nodes: int = 1
    device_type: str = "cuda"

    @classmethod
    def named(cls, name: str, config: Config) -> "Machine":
        if not (found := _NAME.fullmatch(name.replace("×", "x").replace(" ", ""))):
            raise InputError(
                f"'{name}' does not name a machine. Write 24GB for one GPU, 8x80GB for eight, or 2x8x80GB "
                "for two nodes of eight."
            )
        nodes, gpus, size = (int(number or 1) for number in found.groups())
        if nodes * gpus > config.train.batch_size:
            raise InputError(
                f"train.batch_size is {config.train.batch_size}, over all ranks, and {name} has "
                f"{nodes * gpus} GPUs. Give each at least one answer."
            )
        return cls(size, DTYPES.get(config.train.dtype, torch.bfloat16), nodes * gpus, nodes)

    @classmethod
    def of(cls, engine: Engine, ranks: int) -> "Machine":
        return cls(free_and_total_gb(engine.device)[1], engine.dtype, ranks, device_type=engine.device.type)

    def holds(self, estimate: MemoryEstimate) -> bool:
        return estimate.peak_gb <= _USABLE_SHARE * self.device_gb


def free_and_total_gb(device: torch.device) -> tuple[float, float]:
    host = psutil.virtual_memory()
    free, total = torch.cuda.mem_get_info() if device.type == "cuda" else (host.available, host.total)
    return free / GB, total / GB


def plan(inputs: Inputs, machine: Machine, prefix: str = "") -> dict[str, Any]:
    """The `estimate` of `rlhf check`. No weight is loaded. `prefix` goes before each setting."""
    each, figures = _needs(inputs, machine, [])
    alone = _estimate(_without_zero(inputs), machine, ranks=1)
    options = [] if machine.holds(each) else list(_options(inputs, machine, prefix))
    parts = asdict(alone)
    return {
        "memory_gb": parts.pop("peak_gb"),
        "device_memory_gb": machine.device_gb,
        "checkpoint_gb": parts.pop("checkpoint_gb"),
        "export_gb": parts.pop("export_gb"),
        "parts": parts,
        "ranks": machine.ranks,
        "nodes": machine.nodes,
        **figures,
        "disk_gb": disk_needed(inputs),
        "settings_to_fit": [] if machine.holds(each) else options[0]["settings"] if options else None,
        "options": options,
    }


def does_not_fit(estimate: dict[str, Any], what: str = "This run") -> list[Finding]:
    """One finding, or none."""
    if (settings := estimate["settings_to_fit"]) == []:
        return []
    advice = f"Add {' '.join(settings)}" if settings else "It takes more GPUs or a smaller model."
    if settings and estimate["options"][0]["gathers_every_token"]:
        advice = f"It can fit with slow sampling, which gathers every layer for every token. {advice}"
    message = (
        f"{what} does not fit: its largest step needs about {estimate['rank_memory_gb']:.1f} GB in each "
        f"process, and {_USABLE_SHARE:.0%} of {estimate['device_memory_gb']:.0f} GB can be used. {advice}"
    )
    return [Finding("does_not_fit", 0, message)]


def warn_unless_it_fits(inputs: Inputs, engine: Engine, note: Callable[[str], None]) -> None:
    """The estimate is of the worst step, which a run may never meet, so it is not refused."""
    machine = Machine.of(engine, engine.ranks.size)
    note_an_unsharded_critic(inputs.config, machine, note)
    if not find_launch():
        inputs = _without_zero(inputs)
    if _generous_gb(inputs, machine) > machine.device_gb:
        for finding in does_not_fit(plan(inputs, machine)):
            note(finding.message)


def note_an_unsharded_critic(config: Config, machine: Machine, note: Callable[[str], None]) -> None:
    stage = config.actor.zero_stage
    if machine.ranks > 1 and stage and config.has_critic and not config.critic.zero_stage:
        note(
            f"actor.zero_stage is {stage}, but critic.zero_stage is 0, so every rank holds the whole critic "
            f"with its optimizer. To shard it too, set critic.zero_stage={stage}."
        )


def _with(inputs: Inputs, settings: list[str]) -> Inputs:
    return (
        inputs._replace(config=with_overrides(inputs.config.model_dump(), settings)) if settings else inputs
    )


def _without_zero(inputs: Inputs) -> Inputs:
    """As one process runs it with no launcher."""
    learners = inputs.config.learners.items()
    return _with(inputs, [f"{name}.zero_stage=0" for name, own in learners if own.zero_stage])


def _estimate(inputs: Inputs, machine: Machine, ranks: int = 0) -> MemoryEstimate:
    longest = inputs.prompts.longest
    return estimate_memory(inputs.config, machine.dtype, machine.device_type, ranks or machine.ranks, longest)


def _needs(inputs: Inputs, machine: Machine, settings: list[str]) -> tuple[MemoryEstimate, dict[str, Any]]:
    """On each rank with these settings, and the figures by which one way to train is set against another."""
    inputs = _with(inputs, settings)
    config, estimate = inputs.config, _estimate(inputs, machine)
    samples_shards = config.task == "rl" and config.actor.zero_stage == 3 and machine.ranks > 1
    gathers_once = config.train.gather_for_rollout
    if samples_shards and gathers_once is None:  # the engine then decides by what is free
        whole_gb = learners_of(config)[0][0].frozen_bytes(machine.dtype.itemsize) / GB
        gathers_once = 2 * whole_gb < machine.device_gb - estimate.weights_gb - estimate.optimizer_gb
        if gathers_once:
            estimate = _estimate(_with(inputs, ["train.gather_for_rollout=true"]), machine)
    return estimate, {
        "rank_memory_gb": estimate.peak_gb,
        "host_memory_gb": estimate_host_gb(config, machine.dtype, machine.ranks, machine.nodes),
        "gathers_every_token": samples_shards and not gathers_once and config.generation.engine == "builtin",
    }


def _options(inputs: Inputs, machine: Machine, prefix: str) -> Iterator[dict[str, Any]]:
    """One for each way to train that can fit: as asked, with LoRA, and with LoRA on 4-bit weights."""
    config, learners = inputs.config, inputs.config.learners
    lora = [f"{name}.lora_rank=16" for name, own in learners.items() if not own.lora_rank]
    is_quantized, quantize = learners_of(config)[0][0].is_quantized, f"{next(iter(learners))}.quantize=nf4"
    unsharded = [f"{name}.zero_stage=0" for name, own in learners.items() if own.zero_stage]
    ways: list[list[str]] = [[], lora] if lora else [[]]
    if not is_quantized:
        ways.append([*lora, quantize, *unsharded])
    for way in ways:
        may_shard = machine.ranks > 1 and not is_quantized and quantize not in way
        for savings in accumulate(filter(None, _savings(inputs, machine, may_shard)), initial=way):
            settings = list({setting.partition("=")[0]: setting for setting in savings}.values())
            estimate, figures = _needs(inputs, machine, settings)
            if machine.holds(estimate):
                yield {"settings": [prefix + each for each in settings], **figures}
                break


def _savings(inputs: Inputs, machine: Machine, may_shard: bool) -> Iterator[list[str]]:
    """Overrides that leave the result as it is. Those that cost the least time come first."""
    config, learners = inputs.config, inputs.config.learners.items()
    if may_shard:
        yield [f"{name}.zero_stage=2" for name, own in learners if own.zero_stage < 2]
    if _micro_batch_tokens(config, machine) > (least := longest_example(config, inputs.prompts.longest)):
        yield [f"train.micro_batch_tokens={least}"]
    yield [f"{name}.gradient_checkpointing=true" for name, own in learners if not own.gradient_checkpointing]
    if may_shard:
        yield [f"{name}.zero_stage=3" for name, own in learners if own.zero_stage < 3]
        if machine.device_type != "cpu":
            yield [f"{name}.offload_optimizer=true" for name, own in learners if not own.offload_optimizer]
        if config.task == "rl":
            yield ["train.gather_for_rollout=false"]


def _micro_batch_tokens(config: Config, machine: Machine) -> int:
    return config.train.micro_batch_tokens or MICRO_BATCH_TOKENS[machine.device_type == "cpu"]


def _generous_gb(inputs: Inputs, machine: Machine) -> float:
    """Well above any peak, and quick: tracing a pass takes seconds, which a small run need not spend."""
    config = inputs.config
    named = [own.model for own in config.learners.values()]
    if config.task == "rl":
        named += [config.reference.model, *(each.model for own in rewards_of(config) for each in own.sources)]
    length = longest_example(config, inputs.prompts.longest)
    in_a_pass = _micro_batch_tokens(config, machine) + length
    cached = length * math.ceil(max(config.train.batch_size, 256) / machine.ranks)
    total = 0
    for location in filter(None, named):
        whole = files.read_config(location)
        with files.loading(location), torch.device("meta"):
            weights = files.from_config(files.trunk_class(whole), whole).num_parameters()
        shape = whole.get_text_config()
        per_token = shape.num_hidden_layers * shape.hidden_size
        total += 48 * weights + per_token * (200 * in_a_pass + 4 * cached)
    return total / GB
