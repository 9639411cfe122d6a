"""What a run needs of a device and of the disk, worked out from the models' configs with no weight loaded."""

import logging
import weakref
from dataclasses import dataclass
from functools import lru_cache
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch._subclasses import fake_tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from transformers import AutoModelForCausalLM

from rlhf.config import Config
from rlhf.config.schema import LearnerConfig
from rlhf.engine.base import BUCKET_ELEMENTS
from rlhf.engine.plain import MICRO_BATCH_TOKENS
from rlhf.models import files
from rlhf.models.attention import PACKED, supports_packing
from rlhf.models.batch import Span, packed_batch, packed_groups, padded_batch
from rlhf.models.critic import critic_start, exports_adapters
from rlhf.models.kv_cache import cached_per_token
from rlhf.models.layers import recompute_layers
from rlhf.models.lean import repacks
from rlhf.models.logits import BLOCK_ELEMENTS, CHUNK_ELEMENTS, rows_in
from rlhf.models.lora import add_adapters
from rlhf.models.room import PREFILL_WIDTHS, answers_at_once

GB = 1e9
_PROBES_AT_ONCE = 4
"""An admission takes twice a probe's answers, each with a greedy one, and each is read after two prompts."""
_CHUNK_COPIES = 4
"""In fp32, that a draw makes of a chunk of logits."""

logging.getLogger(fake_tensor.__name__).setLevel(logging.CRITICAL)  # it logs each error that it raises


@dataclass(frozen=True)
class MemoryEstimate:
    """Tensors on one rank, as torch.cuda.max_memory_allocated counts them."""

    peak_gb: float
    """Weights and optimizer, with the larger of sampling and an update (gradients and activations)."""
    weights_gb: float
    optimizer_gb: float
    gradients_gb: float
    activations_gb: float
    sampling_gb: float
    checkpoint_gb: float
    export_gb: float
    """Of the actor, and of a critic and an EMA if there are any."""


@dataclass(frozen=True)
class _Model:
    location: str
    has_logits: bool = False
    lora_rank: int = 0
    lora_modules: str | None = None

    def packs(self, fast_path: bool) -> bool:
        shape = files.read_config(self.location)
        return fast_path and supports_packing(shape) and not files.runs_own_code(shape)

    def build(self, dtype: torch.dtype, fast_path: bool = False) -> Any:
        shape = files.read_config(self.location)
        attention = {"attn_implementation": PACKED} if self.packs(fast_path) else {}
        with files.loading(self.location), torch.device("meta"):
            auto_class: Any = AutoModelForCausalLM if self.has_logits else files.trunk_class(shape)
            module = files.from_config(auto_class, shape, dtype=dtype, **attention).eval()
            if self.lora_rank:
                add_adapters(module, LearnerConfig(lora_rank=self.lora_rank, lora_modules=self.lora_modules))
        return module

    def count(self) -> tuple[int, int, int]:
        """Weights: those that are trained, those of the loaded model, and those in its embedding tables."""
        module = self.build(torch.float32)
        trained = sum(weight.numel() for weight in module.parameters() if weight.requires_grad)
        loaded = sum(weight.numel() for name, weight in module.named_parameters() if "lora_" not in name)
        tables = {layer.weight for layer in module.modules() if isinstance(layer, nn.Embedding)}
        return trained, loaded, sum(table.numel() for table in tables)


def _learners(config: Config) -> list[tuple[_Model, LearnerConfig]]:
    """The actor first."""
    if config.task == "reward":
        reward = config.reward
        return [(_Model(str(reward.model), False, reward.lora_rank, reward.lora_modules), reward)]
    actor, critic = config.actor, config.critic
    found: list[tuple[_Model, LearnerConfig]] = [
        (_Model(actor.model, True, actor.lora_rank, actor.lora_modules), actor)
    ]
    if config.has_critic:
        found.append((_Model(critic_start(config), False, critic.lora_rank, critic.lora_modules), critic))
    return found


class DiskEstimate(NamedTuple):
    """In GB."""

    checkpoint: float
    exports: float
    """Those that every run makes."""
    whole_model: float
    trained_weights: float
    """Like `whole_model`, of the model that the run is for."""


def estimate_disk(config: Config) -> DiskEstimate:
    trained, loaded, _ = zip(*(model.count() for model, _ in _learners(config)), strict=True)
    saved = 3 * sum(trained) + config.actor.ema * trained[0]
    exported = loaded[0] * (1 + config.actor.ema) + trained[0] * bool(config.actor.lora_rank)
    if config.has_critic:
        exported += trained[1] if exports_adapters(config) else loaded[1]
    return DiskEstimate(*(4 * count / GB for count in (saved, exported, loaded[0], trained[0])))


def estimate_memory(
    config: Config, dtype: torch.dtype, device_type: str, ranks: int, longest_prompt: int
) -> MemoryEstimate:
    """For the worst step: every prompt is the longest, and every answer runs to the limit."""
    on_cpu, size, train = device_type == "cpu", dtype.itemsize, config.train
    answer = config.generation.max_answer_tokens
    budget = train.micro_batch_tokens or MICRO_BATCH_TOKENS[on_cpu]
    answers = -(-train.batch_size // (ranks * config.ppo.minibatches))
    learners = _learners(config)
    actor = learners[0][0]

    weights = optimizer = gradients = lasting = activations = sampling = 0.0
    # The critic's pass comes first, and its gradients wait for the actor's.
    for model, settings in reversed(learners):
        trained, loaded, _ = model.count()
        stage = settings.zero_stage if ranks > 1 else 0
        frozen = (
            loaded if model.lora_rank and (model is actor or not _critic_shares_trunk(config, ranks)) else 0
        )
        states = 4 * trained * (2 + (model is actor and config.actor.ema))
        keeps_gradients = on_cpu and train.fast_path and not stage
        pretrains = model is actor and bool(config.pretrain.path)
        group = config.answers_per_prompt if model.packs(train.fast_path) and not pretrains else 1
        held_answers, rows, width = _micro_batch(answers, group, longest_prompt, answer, budget)
        accumulates = answers > held_answers or pretrains or keeps_gradients or stage > 0
        read = width if pretrains else answer * held_answers // rows
        shape = _Pass(rows, width, read, accumulates, keeps_gradients and size == 4, stage > 0)
        needed = _trace(model, shape, dtype, on_cpu, train.fast_path, settings.gradient_checkpointing)
        if stage:
            weights += size * (trained + frozen) / (ranks if stage == 3 else 1)
            weights += size * min(BUCKET_ELEMENTS, 2 * trained) * (stage > 1)
            shard = 0 if settings.offload_optimizer else 1 / ranks
            optimizer += (4 * trained + states) * shard
            own = size * trained * (1 if stage == 1 else shard)
            needed = max(needed, 4 * trained * shard)  # the step makes an fp32 gradient
            needed += 2 * size * min(BUCKET_ELEMENTS, loaded) * (stage == 3)
            sampling = size * loaded * (stage == 3 and bool(train.gather_for_rollout))
        else:
            weights += 4 * trained + size * frozen
            optimizer += states
            own = 4 * trained
            sampling = size * trained * (size < 4)  # autocast's copies
            sampling += size * loaded * (on_cpu and model.packs(train.fast_path) and repacks(dtype, answer))
        lasting += own * keeps_gradients
        gradients += own
        activations = max(activations - own, needed)

    held, visiting = _frozen_bytes(config, size, ranks)
    weights += held
    decoding = _decoding_bytes(config, size, on_cpu, ranks, longest_prompt, budget)
    reading = _reading_bytes(config, size, on_cpu, longest_prompt, budget)
    sampling = max(sampling, visiting) + max(decoding, reading)
    peak = weights + optimizer + max(gradients + activations, lasting + sampling)
    parts = (part / GB for part in (peak, weights, optimizer, gradients, activations, sampling))
    return MemoryEstimate(*(*parts, *estimate_disk(config)[:2]))


def _micro_batch(answers: int, group: int, prompt: int, answer: int, budget: int) -> tuple[int, int, int]:
    """The fullest one's answers, its prompts, and the tokens of a prompt with the answers that share it."""
    spans = [Span([row // group] * prompt + [row] * answer, prompt) for row in range(answers)]
    rows = packed_groups(spans, budget)[0]
    prompts = len({row // group for row in rows})
    return len(rows), prompts, prompt + answer * len(rows) // prompts


def _critic_shares_trunk(config: Config, ranks: int) -> bool:
    """Whether another model keeps the weights that the critic starts from, frozen and whole on the device."""
    start, actor = critic_start(config), config.actor
    stages = [config.critic.zero_stage]
    if start == actor.model and (actor.lora_rank or not (config.reference.model or config.reference.offload)):
        stages.append(actor.zero_stage)
    elif start == config.reward.model and not config.reward.offload:
        stages.append(config.reward_zero_stage)
    else:
        return False
    return ranks == 1 or 3 not in stages


def _frozen_bytes(config: Config, size: int, ranks: int) -> tuple[float, float]:
    """Of the reference and reward models: those that stay on the device, and the largest that visits it."""
    models = [
        (size * _Model(source.model).count()[1], config.reward_zero_stage, config.reward.offload)
        for source in config.reward.sources
        if source.model
    ]
    reference = config.reference.model or config.actor.model
    if not config.actor.lora_rank or reference != config.actor.model:
        _, loaded, tables = _Model(reference, True).count()
        fp32_tables = 0 if config.actor.zero_stage and ranks > 1 else (4 - size) * tables
        models.append((size * loaded + fp32_tables, config.actor.zero_stage, config.reference.offload))
    shares = [(whole / (ranks if stage == 3 else 1), offload) for whole, stage, offload in models]
    return (
        sum(share for share, offload in shares if not offload),
        max((share for share, offload in shares if offload), default=0),
    )


def _decoding_bytes(config: Config, size: int, on_cpu: bool, ranks: int, prompt: int, budget: int) -> float:
    """The KV cache, with a layer's work on the prompts or with the logits and a draw's copies of them."""
    whole = files.read_config(config.actor.model)
    shape, packs = whole.get_text_config(), _Model(config.actor.model).packs(config.train.fast_path)
    asked = max(config.train.batch_size, _PROBES_AT_ONCE * config.guards.probe_answers, config.eval.answers)
    rows = min(-(-asked // ranks), answers_at_once(config, whole, on_cpu, ranks, prompt, packs))
    cache = rows * (prompt + config.generation.max_answer_tokens) * cached_per_token(whole) * size
    prefilled = min(rows * prompt, max(prompt, budget)) if packs else rows * prompt
    logits = rows * shape.vocab_size
    drawing = size * logits + max(size * logits, 4 * _CHUNK_COPIES * min(logits, CHUNK_ELEMENTS[on_cpu]))
    return cache + max(prefilled * shape.hidden_size * PREFILL_WIDTHS * size, drawing)


def _reading_bytes(config: Config, size: int, on_cpu: bool, prompt: int, budget: int) -> int:
    """The reference's pass over an admission's answers: a layer's work, or a block of logits."""
    shape = files.read_config(config.actor.model).get_text_config()
    answer = config.generation.max_answer_tokens
    positions = min(max(budget, answer), _PROBES_AT_ONCE * config.guards.probe_answers * answer)
    logits = min(positions * shape.vocab_size, BLOCK_ELEMENTS[on_cpu])
    in_layer = (prompt + positions) * shape.hidden_size * PREFILL_WIDTHS * size
    return int(max(in_layer, size * logits + 3 * 4 * min(logits, CHUNK_ELEMENTS[on_cpu])))


@dataclass(frozen=True)
class _Pass:
    rows: int
    length: int
    read: int
    """Positions of each row that get logits."""
    accumulates: bool
    """The gradients exist before it starts."""
    in_place: bool
    """Each weight's gradient is added where it lies, as on the CPU's fast path."""
    zero: bool
    """Weights are held in the compute type, with no autocast."""


@lru_cache(maxsize=16)
def _trace(
    model: _Model, shape: _Pass, dtype: torch.dtype, on_cpu: bool, fast_path: bool, recompute: bool
) -> float:
    """The most bytes, besides weights and gradients, in a forward and backward pass over fake tensors."""
    module = model.build(dtype if shape.zero or model.lora_rank else torch.float32, fast_path)
    if recompute:
        recompute_layers(module)
    autocast = dtype != torch.float32 and not shape.zero
    with fake_tensor.FakeTensorMode(allow_non_fake_inputs=True):
        trained = _fill_with_fakes(module, dtype if shape.zero else torch.float32)
        for weight in trained if shape.accumulates else ():
            weight.grad = torch.empty_like(weight)
        for layer in module.modules():
            if autocast and not on_cpu and isinstance(layer, nn.LayerNorm):
                layer.register_forward_pre_hook(lambda _, inputs: inputs[0].float())  # as CUDA's autocast
        unseen = {size for w in trained if shape.in_place for size in (w.shape, w.shape[::-1])}
        try:
            with _Tally(module, unseen) as tally:
                with torch.autocast("cpu", dtype if autocast else None, enabled=autocast):
                    hidden = _forward(module, shape)
                    head = module.get_output_embeddings() if model.has_logits else None
                    output, of_hidden = _read(head, hidden, on_cpu) if head else (hidden.sum(), None)
                del hidden
                output.backward(of_hidden)
        except RuntimeError:
            # Routing to experts cannot run on fake tensors. Such a model gets what dense layers tend to take.
            text = module.config.get_text_config()
            layers = 2 if recompute else text.num_hidden_layers
            logits = min(shape.rows * shape.read * text.vocab_size, BLOCK_ELEMENTS[on_cpu]) * model.has_logits
            copies = 4 * _CHUNK_COPIES * min(logits, CHUNK_ELEMENTS[on_cpu])
            return (
                shape.rows * shape.length * layers * text.hidden_size * 40 + logits
            ) * dtype.itemsize + copies
    return tally.peak - (0 if shape.accumulates else sum(weight.nbytes for weight in trained))


def _fill_with_fakes(module: nn.Module, trained_dtype: torch.dtype) -> list[nn.Parameter]:
    """Autocast ignores the meta device. Returns the weights that are trained."""
    fakes = {
        weight: nn.Parameter(
            torch.empty(weight.shape, dtype=trained_dtype if weight.requires_grad else weight.dtype),
            weight.requires_grad,
        )
        for weight in module.parameters()
    }
    for layer in module.modules():
        for name, weight in list(layer.named_parameters(recurse=False)):
            setattr(layer, name, fakes[weight])
        for name, buffer in list(layer.named_buffers(recurse=False)):
            setattr(layer, name, torch.empty(buffer.shape, dtype=buffer.dtype))
    return [weight for weight in fakes.values() if weight.requires_grad]


def _forward(module: Any, shape: _Pass) -> Tensor:
    cpu = torch.device("cpu")
    if module.config._attn_implementation == PACKED:  # its memory does not depend on where sequences end
        batch = packed_batch([Span([0] * shape.rows * shape.length, 0)], cpu)
    else:
        batch = padded_batch([Span([0] * shape.length, 0)] * shape.rows, cpu)
    return module.base_model(**batch.inputs).last_hidden_state.flatten(0, 1)[: shape.rows * shape.read]


def _read(head: Any, hidden: Tensor, on_cpu: bool) -> tuple[Tensor, Tensor]:
    """Takes the memory that `logits.Blocks` does, in fewer operations. Returns `hidden` and its gradient."""
    vocabulary = len(head.weight)
    size = rows_in(BLOCK_ELEMENTS, on_cpu, vocabulary)
    for block in hidden.detach().split(size)[:2]:  # the second finds the head's gradient in its way
        logits = head(block.requires_grad_())
        # A log-softmax and two gradients, of which one takes the logits' place if there is but one chunk.
        chunk = rows_in(CHUNK_ELEMENTS, on_cpu, vocabulary)
        torch.empty((3 * chunk if len(hidden) > chunk else 2 * len(hidden)) * vocabulary)
        logits.backward(logits.detach())
        del logits
    return hidden, torch.empty_like(hidden)


class _Tally(TorchDispatchMode):
    """Follows the bytes of every tensor that is made, until it is freed."""

    def __init__(self, module: nn.Module, unseen_shapes: set[Any]) -> None:
        super().__init__()
        held = [tensor for weight in module.parameters() for tensor in (weight, weight.grad)]
        self._bytes = {id(tensor.untyped_storage()): 0 for tensor in held if tensor is not None}
        self._unseen_shapes = unseen_shapes
        self._now = self.peak = 0

    def __torch_dispatch__(self, operation: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = operation(*args, **(kwargs or {}))
        for tensor in tree_leaves(result):
            if isinstance(tensor, Tensor) and id(storage := tensor.untyped_storage()) not in self._bytes:
                self._bytes[id(storage)] = 0 if tensor.shape in self._unseen_shapes else storage.nbytes()
                self._now += self._bytes[id(storage)]
                weakref.finalize(storage, self._free, id(storage))
        self.peak = max(self.peak, self._now)
        return result

    def _free(self, key: int) -> None:
        self._now -= self._bytes.pop(key)
