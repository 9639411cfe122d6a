"""DeepSpeed, for several ranks. Imported only under its launcher."""

import logging
import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from dataclasses import dataclass
from functools import partial
from typing import Any

import deepspeed
import torch
from deepspeed import utils as fragments
from torch import Tensor, nn

from rlhf.config.schema import LearnerConfig
from rlhf.engine.base import BUCKET_ELEMENTS, LIVE_ELEMENTS, WEIGHT, Learner, Placed, Version
from rlhf.engine.cpu.heap import return_freed_memory
from rlhf.engine.gathering import buckets, fits_when_gathered, gathered, whole
from rlhf.engine.optimizer import AdamW, Update
from rlhf.engine.plain import PlainEngine, PlainLearner, magnitudes


@dataclass
class DeepSpeedEngine(PlainEngine):
    def __post_init__(self) -> None:
        super().__post_init__()
        self.cleanup = ExitStack()
        """DeepSpeed's hooks, and ours on tensors, hold their models where Python's collector cannot see."""

    def close(self) -> None:
        self.cleanup.close()

    def learner(self, module: nn.Module, settings: LearnerConfig, ema_decay: float | None = None) -> Learner:
        kind = (ReplicatedLearner, ZeroLearner, ZeroLearner, ShardedLearner)[settings.zero_stage]
        return kind(self, module, settings, ema_decay)

    def frozen(self, module: nn.Module, *, shard: bool, offload: bool) -> Placed:
        if not shard:
            return super().frozen(module, shard=False, offload=offload)
        return ZeroModel(self, module.requires_grad_(False), 3, None, "offload_param" if offload else None)

    def start(
        self, module: nn.Module, stage: int, optimizer: AdamW | None, offload: str | None = None
    ) -> Any:
        bucket = min(BUCKET_ELEMENTS, 2 * sum(weight.numel() for weight in module.parameters()))
        zero: dict[str, Any] = {
            "stage": stage,
            "reduce_bucket_size": bucket,
            "stage3_prefetch_bucket_size": bucket,
            "stage3_param_persistence_threshold": 10_000,
            "stage3_max_live_parameters": LIVE_ELEMENTS,
            "stage3_max_reuse_distance": LIVE_ELEMENTS,
            "memory_efficient_linear": True,  # else autograd holds every gathered weight until backward
        }
        # Ranks choose different experts, but must gather the same weights, so a block is gathered whole.
        blocks = [name for name, part in module.named_modules() if hasattr(part, "experts")]
        zero["leaf_module"] = {"names": blocks}
        if offload:
            zero[offload] = {"device": "cpu", "pin_memory": self.device.type != "cpu"}
        config = {
            "train_micro_batch_size_per_gpu": 1,
            "managed_gradient_accumulation": False,  # the number of micro-batches follows their tokens
            "gradient_clipping": self.settings.max_grad_norm if stage else 0.0,
            "zero_optimization": zero,
            "zero_allow_untested_optimizer": True,
            # This timer waits for the device in each forward pass, which would spoil a CUDA graph.
            "timers": {"throughput": {"enabled": False}},
            "zero_force_ds_cpu_optimizer": False,
            # A static scale, which the trainer moves for actor and critic together.
            "fp16": {"enabled": bool(stage) and self.dtype == torch.float16, "loss_scale": 1},
            "bf16": {"enabled": bool(stage) and self.dtype == torch.bfloat16},
        }
        if stage in (1, 2):
            for weight in module.parameters():
                dtype = self.dtype if weight.is_floating_point() else None  # else it is packed in 4 bits
                weight.data = weight.data.to(self.device, dtype)
            self.frozen_weights.share(module)
        if stage == 3:
            self._shard(module, config)
        # DeepSpeed refuses one that is not LOCAL_RANK, as when mpirun starts torchrun or hides other cards.
        os.environ.pop("OMPI_COMM_WORLD_LOCAL_RANK", None)
        wrapped = deepspeed.initialize(model=module, optimizer=optimizer, config=config)[0]
        self.cleanup.callback(wrapped.destroy)
        module.eval()
        return_freed_memory()
        return wrapped

    def _shard(self, module: nn.Module, config: dict[str, Any]) -> None:
        """Converts and shards one tensor at a time, so neither host nor device holds a copy of the model."""
        for buffer in module.buffers():  # DeepSpeed moves only the parameters of a sharded model
            buffer.data = buffer.data.to(self.device)
        first: Any = None
        for weight in module.parameters():
            # DeepSpeed broadcasts into it, which would turn a file's shared pages into this rank's own.
            weight.data = weight.data.to(self.device, self.dtype, copy=True)
            if first is None:
                first = weight
                deepspeed.zero.Init(nn.ParameterList([first]), config_dict_or_path=config, dtype=self.dtype)
            else:
                first.convert_to_zero_parameters([weight])


class ReplicatedLearner(PlainLearner):
    """Stage 0: the plain learner on every rank, with DeepSpeed averaging the gradients."""

    def __init__(
        self, engine: DeepSpeedEngine, module: nn.Module, settings: LearnerConfig, ema_decay: float | None
    ) -> None:
        for weight in module.parameters():
            if weight.requires_grad:  # widened on the device, and not first in host memory
                weight.data = weight.data.to(engine.device)
        super().__init__(engine, module, settings, ema_decay)
        self._deepspeed = engine.start(module, 0, self._optimizer)

    def backward(self, loss: Tensor) -> None:
        super().backward(loss * self.engine.ranks.size)

    def step(self, learning_rate: float) -> float:
        self._deepspeed.buffered_allreduce_fallback(elements_per_buffer=BUCKET_ELEMENTS)
        return super().step(learning_rate)


class ZeroModel:
    def __init__(
        self,
        engine: DeepSpeedEngine,
        module: nn.Module,
        stage: int,
        optimizer: AdamW | None,
        offload: str | None,
    ) -> None:
        self.engine = engine
        self.module: Any = module
        self.device = engine.device
        self.micro_batch_tokens = engine.micro_batch_tokens
        self._stage = stage
        self._bytes = sum(weight.numel() for weight in module.parameters()) * engine.dtype.itemsize
        self._deepspeed = engine.start(module, stage, optimizer, offload)
        self._whole = self._has_warned = False

    @property
    def can_replay(self) -> bool:
        return self._whole and self.device.type == "cuda"

    def __call__(self, batch: Any) -> Tensor:
        return self.module(batch) if self._whole else self._deepspeed(batch)

    @contextmanager
    def inference(self, many_passes: bool = False) -> Iterator[None]:
        gather = self._stage == 3 and many_passes and self._may_gather()
        self._release()
        self._whole = gather or self._stage < 3
        try:
            with torch.no_grad(), whole(self.module) if gather else nullcontext():
                yield
        finally:
            self._whole = False
        self._release()
        if gather and self.device.type == "cpu":
            return_freed_memory()

    def in_step(self, count: int) -> int:
        return count if self._whole else self.engine.ranks.most(count, self.device)

    def _may_gather(self) -> bool:
        wanted = self.engine.settings.gather_for_rollout
        if wanted is not None:
            return wanted
        ranks = self.engine.ranks
        fits = not ranks.most(int(not fits_when_gathered(self._bytes, self.device)), self.device)
        if not fits and ranks.is_main and not self._has_warned:
            self._has_warned = True
            logging.getLogger("rlhf").warning(
                "Sampling will be many times slower: every layer is gathered from all ranks for every token. "
                "Gathering the model once takes %.1f GB on each rank, and less than twice that is free. If "
                "it fits beside the KV cache, set train.gather_for_rollout=true. More ranks, "
                "offload_optimizer and LoRA each free memory.",
                self._bytes / 1e9,
            )
        return fits

    def _release(self) -> None:
        """Drop what ZeRO-3 has prefetched for a pass that is not coming."""
        if self._stage == 3:
            self._deepspeed.optimizer.empty_partition_cache()


class ZeroLearner(ZeroModel):
    """Stages 1 to 3: weights in the compute type, and an fp32 master copy sharded with the optimizer."""

    def __init__(
        self, engine: DeepSpeedEngine, module: nn.Module, settings: LearnerConfig, ema_decay: float | None
    ) -> None:
        self._weights = {name: weight for name, weight in module.named_parameters() if weight.requires_grad}
        self.shapes = {name: weight.shape for name, weight in self._weights.items()}
        self._optimizer = AdamW(module, settings.weight_decay, ema_decay)
        self.fields = (WEIGHT, *self._optimizer.fields)
        self.updates = self._rewrites = 0
        offload = "offload_optimizer" if settings.offload_optimizer else None
        exact = {n: w.data for n, w in self._weights.items() if engine.dtype not in (w.dtype, torch.float32)}
        super().__init__(engine, module, settings.zero_stage, self._optimizer, offload)
        # DeepSpeed makes its master copy from the 16-bit weights. The EMA starts from that copy, below.
        for name in list(exact):
            weight = exact.pop(name).to(self.device, torch.float32, copy=True)
            self.write(name, WEIGHT, engine.ranks.broadcast(weight))
        # ZeRO scatters gradients as they appear, so they are measured on their way there.
        self._peaks = torch.zeros(len(self._weights), device=self.device)
        for index, weight in enumerate(self._weights.values()):
            engine.cleanup.callback(weight.register_hook(partial(self._note_peak, index)).remove)
        self._has_state = False
        if settings.zero_stage < 3:
            # These stages map the state of every group as soon as the first one has stepped.
            for group in self._optimizer.param_groups:
                self._optimizer.state_of(*group["params"])

    def backward(self, loss: Tensor) -> None:
        self._deepspeed.optimizer.loss_scaler.cur_scale = self.engine.loss_scale.value
        self._deepspeed.backward(loss * self.engine.ranks.size)

    def broken_gradient(self) -> str | None:
        # The peaks add up over micro-batches and ranks, so below this limit no sum can overflow later.
        limit = min(torch.finfo(self.engine.dtype).max, 1e15)
        return self.engine.first_broken(self._weights, self._peaks.clone(), limit)

    def broken_weight(self) -> str | None:
        weights = {name: self._own_part(w) for name, w in self.module.named_parameters()}
        return self.engine.first_broken(weights, magnitudes(weights.values()).to(self.device))

    def step(self, learning_rate: float) -> float:
        self.updates += 1
        self._step(Update(learning_rate, self.updates))
        return float(self._deepspeed.get_global_grad_norm())

    def discard(self) -> None:
        self._step(None)

    def make_room(self) -> None:
        """DeepSpeed's buffers are its own."""

    def read(self, name: str, field: str) -> Tensor:
        if field == WEIGHT:
            return fragments.safe_get_full_fp32_param(self._weights[name])
        self._create_state()
        return fragments.safe_get_full_optimizer_state(self._weights[name], field)

    @property
    def version(self) -> Version:
        return Version(self._rewrites, self.updates)

    def write(self, name: str, field: str, value: Tensor) -> None:
        self._rewrites += 1
        weight, value = self._weights[name], value.to(self.device)
        if field == WEIGHT:
            fragments.safe_set_full_fp32_param(weight, value)
            weight.data.copy_(value)
        else:
            self._create_state()
            fragments.safe_set_full_optimizer_state(weight, value, field)

    def frozen_tensors(self) -> Iterator[tuple[str, Tensor]]:
        self._release()
        names = {weight: name for name, weight in self.module.named_parameters() if not weight.requires_grad}
        for bucket in buckets(names):
            with gathered(bucket if self._stage == 3 else []):
                wholes = [(names[weight], weight.data) for weight in bucket]
            yield from wholes

    def _own_part(self, weight: Any) -> Tensor:
        return weight

    def _note_peak(self, index: int, gradient: Tensor) -> None:
        self._peaks[index] += magnitudes([gradient])[0]

    def _step(self, update: Update | None) -> None:
        self._optimizer.update = update
        self._deepspeed.step()
        self._peaks.zero_()
        self._has_state |= self._deepspeed.was_step_applied()

    def _create_state(self) -> None:
        """DeepSpeed maps optimizer state to tensors only in its first step, so take one that does nothing."""
        if not self._has_state:
            self.backward(self(self.module.batch([])).float().sum() * 0)
            self.discard()


class ShardedLearner(ZeroLearner):
    """Stage 3, where each rank holds an equal run of every tensor, padded at the end."""

    def write(self, name: str, field: str, value: Tensor) -> None:
        """DeepSpeed's own setter fails on a tensor that does not divide evenly among the ranks."""
        length = -(-value.numel() // self.engine.ranks.size)
        self.write_shard(name, field, value.flatten()[self.engine.ranks.rank * length :][:length])

    def read_shard(self, name: str, field: str) -> Tensor:
        weight = self._weights[name]
        if field == WEIGHT:
            shard = fragments.safe_get_local_fp32_param(weight)
        else:
            self._create_state()
            shard = fragments.safe_get_local_optimizer_state(weight, field)
        return shard.detach()[: len(self._own_part(weight))]

    def write_shard(self, name: str, field: str, values: Tensor) -> None:
        self._rewrites += 1
        weight: Any = self._weights[name]
        shard = nn.functional.pad(values.to(self.device), (0, len(weight.ds_tensor) - len(values)))
        if field == WEIGHT:
            self._release()
            fragments.safe_set_local_fp32_param(weight, shard)
            weight.ds_tensor.data.copy_(shard)
        else:
            self._create_state()
            fragments.safe_set_local_optimizer_state(weight, shard, field)

    def _own_part(self, weight: Any) -> Tensor:
        """This rank's shard without its padding."""
        return weight.ds_tensor[: max(0, weight.ds_numel - self.engine.ranks.rank * len(weight.ds_tensor))]
