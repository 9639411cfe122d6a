"""What a run needs of a device, a host and a disk, from the models' configs and with no weight loaded."""

from dataclasses import dataclass
from typing import NamedTuple

import torch

from rlhf.config import Config
from rlhf.config.reward import RewardConfig
from rlhf.config.schema import LearnerConfig
from rlhf.engine.base import BUCKET_ELEMENTS, LIVE_ELEMENTS
from rlhf.engine.plain import MICRO_BATCH_TOKENS
from rlhf.models import files
from rlhf.models.batch import Span, packed_groups
from rlhf.models.critic import critic_start, exports_adapters, is_critic_quantized
from rlhf.models.kv_cache import cached_per_token
from rlhf.models.lean import repacks
from rlhf.models.logits import BLOCK_ELEMENTS, CHUNK_ELEMENTS
from rlhf.models.outline import Outline
from rlhf.models.room import PREFILL_WIDTHS, RUN_ON_TOKENS, answers_at_once
from rlhf.models.tracing import CHUNK_COPIES, Pass, trace

GB = 1e9
_PROBES_AT_ONCE = 2
"""The judge draws up to a probe's answers at a time, each with a greedy one, and reads each twice."""
_BYTES_A_TOKEN = 600
"""In the tokenizer, and the tables made from it. Measured: 580 with whole words, and 750 with SmolLM2's."""
_PROCESS_GB = 2.0
"""An allowance for Python, torch, CUDA's libraries and the data, in each rank."""
_TEXTS_OF_A_PAIR = 3
"""The chosen answer, the rejected one, and junk."""


@dataclass(frozen=True)
class MemoryEstimate:
    """On one rank. On a GPU, as torch.cuda.max_memory_allocated counts."""

    peak_gb: float
    """The next three, with the larger of sampling and an update (gradients and activations)."""
    tokenizer_gb: float
    """It takes nothing of a GPU."""
    weights_gb: float
    optimizer_gb: float
    gradients_gb: float
    activations_gb: float
    sampling_gb: float
    checkpoint_gb: float
    export_gb: float
    """Of the actor, and of a critic and an EMA if there are any."""


class DiskEstimate(NamedTuple):
    """In GB."""

    checkpoint: float
    exports: float
    """Those that every run makes."""
    whole_model: float
    trained_weights: float
    """Like `whole_model`, of the model that the run is for."""


class _Frozen(NamedTuple):
    model: Outline
    is_sharded: bool
    is_offloaded: bool
    loads_in_fp32: bool = False
    """And then its embeddings stay so."""


def learners_of(config: Config) -> list[tuple[Outline, LearnerConfig]]:
    """The one that the run is for comes first."""
    actor, reward = config.actor, config.reward
    if config.task == "reward":
        return [(Outline.of(str(reward.model), quantize=bool(reward.quantize)).trained_as(reward), reward)]
    found: list[tuple[Outline, LearnerConfig]] = [
        (Outline.of(actor.model, has_logits=True, quantize=bool(actor.quantize)).trained_as(actor), actor)
    ]
    if config.has_critic:
        start = critic_start(config, may_download=False)
        critic = Outline.of(start, quantize=is_critic_quantized(config, may_download=False))
        found.append((critic.trained_as(config.critic), config.critic))
    return found


def rewards_of(config: Config) -> list[RewardConfig]:
    """The one that is trained on, and a second opinion, which stays loaded beside it."""
    return [config.reward, *filter(None, [config.eval.reward])]


def _stage_of(settings: LearnerConfig, ranks: int) -> int:
    """One rank has nothing to shard, and is worth a launcher only to offload."""
    return settings.zero_stage if ranks > 1 or settings.offload_optimizer else 0


def _frozen_models(config: Config, ranks: int) -> list[_Frozen]:
    """The reward models, and a reference that is not the actor's own trunk."""
    if config.task != "rl":
        return []
    actor, reference = config.actor, config.reference.model or config.actor.model
    models = [
        _Frozen(Outline.of(source.model), ranks > 1 and config.reward_zero_stage == 3, reward.offload)
        for reward in rewards_of(config)
        for source in reward.sources
        if source.model
    ]
    if not actor.lora_rank or reference != actor.model:
        stage = actor.zero_stage if ranks > 1 else 0
        model = Outline.of(reference, has_logits=True, quantize=bool(actor.quantize))
        models.append(_Frozen(model, stage == 3, config.reference.offload, not (stage or actor.quantize)))
    return models


def estimate_disk(config: Config) -> DiskEstimate:
    trained, loaded, *_ = zip(*(model.counts for model, _ in learners_of(config)), strict=True)
    saved = 3 * sum(trained) + config.actor.ema * trained[0]
    exported = loaded[0] * (1 + config.actor.ema) + trained[0] * bool(config.actor.lora_rank)
    if config.has_critic:
        exported += trained[1] if exports_adapters(config, may_download=False) else loaded[1]
    return DiskEstimate(*(4 * count / GB for count in (saved, exported, loaded[0], trained[0])))


def estimate_host_gb(config: Config, dtype: torch.dtype, ranks: int, nodes: int) -> float:
    """On each node, beside its GPUs: what is offloaded, and the largest model while it is loaded."""
    size, on_node, loading, offloaded = dtype.itemsize, ranks // nodes, [], 0.0
    for model, settings in learners_of(config):
        # Several ranks leave the weights that they will train mapped, and convert one tensor at a time.
        stays_mapped = ranks > 1 and not model.lora_rank
        loading.append(model.loading_bytes(size if model.lora_rank else 4, on_node, stays_mapped))
        if settings.offload_optimizer and settings.zero_stage:
            copies = 4 + (settings is config.actor and config.actor.ema)  # with master weights and gradients
            offloaded += 4 * copies * model.counts.trained / nodes
    for model, is_sharded, is_offloaded, loads_in_fp32 in _frozen_models(config, ranks):
        loading.append(model.loading_bytes(4 if loads_in_fp32 else size, on_node, is_sharded))
        offloaded += is_offloaded * model.frozen_bytes(size) * (1 / nodes if is_sharded else on_node)
    return on_node * _PROCESS_GB + (max(loading) + offloaded) / GB


def estimate_memory(
    config: Config, dtype: torch.dtype, device_type: str, ranks: int, longest_prompt: int
) -> MemoryEstimate:
    """For the worst step: every prompt is the longest, and every answer or row runs to the limit."""
    on_cpu, size, train = device_type == "cpu", dtype.itemsize, config.train
    budget = train.micro_batch_tokens or MICRO_BATCH_TOKENS[on_cpu]
    learners = learners_of(config)
    lead = learners[0][0]

    weights = optimizer = gradients = lasting = activations = copies = 0.0
    # The critic's pass comes first, and its gradients wait for the actor's.
    for model, settings in reversed(learners):
        trained, loaded, _, in_4_bits, _ = model.counts
        stage = _stage_of(settings, ranks)
        has_trunk = model.lora_rank and (model is lead or not _critic_shares_trunk(config, ranks))
        frozen = model.frozen_bytes(size) if has_trunk else 0
        states = 4 * trained * (2 + (model is lead and config.actor.ema))
        keeps_gradients = on_cpu and train.fast_path and not stage
        rows, width, read, is_one_of_many = _fullest_pass(config, model, ranks, longest_prompt, budget)
        accumulates = is_one_of_many or keeps_gradients or stage > 0
        shape = Pass(rows, width, read, accumulates, keeps_gradients and size == 4, stage > 0)
        needed = trace(model, shape, dtype, on_cpu, train.fast_path, settings.gradient_checkpointing)
        if stage:
            weights += (size * trained + frozen) / (ranks if stage == 3 else 1)
            weights += size * min(BUCKET_ELEMENTS, 2 * trained) * (stage > 1)
            shard = 0 if settings.offload_optimizer else 1 / ranks
            optimizer += (4 * trained + states) * shard
            own = size * trained * (1 if stage == 1 else shard)
            needed = max(needed, 4 * trained * shard)  # the step makes an fp32 gradient
            needed += size * (min(LIVE_ELEMENTS, loaded) + min(BUCKET_ELEMENTS, loaded)) * (stage == 3)
            copies = size * loaded * (stage == 3 and bool(train.gather_for_rollout))
        else:
            weights += 4 * trained + frozen
            optimizer += states
            own = 4 * trained
            copies = size * trained * (size < 4)  # autocast's
            if config.task == "rl" and on_cpu and model.packs(train.fast_path):
                copies += size * (loaded - in_4_bits) * repacks(dtype, config.generation.max_answer_tokens)
        lasting += own * keeps_gradients
        gradients += own
        activations = max(activations - own, needed)

    held, visiting = _frozen_bytes(config, size, ranks)
    weights += held + size * lead.counts.unpacked
    sampling = max(copies, visiting)
    if config.task == "rl":
        decoding = _decoding_bytes(config, size, on_cpu, ranks, longest_prompt, budget)
        sampling += max(decoding, _reading_bytes(config, size, on_cpu, longest_prompt, budget))
    tokenizer = on_cpu * _BYTES_A_TOKEN * files.read_config(lead.location).get_text_config().vocab_size
    peak = tokenizer + weights + optimizer + max(gradients + activations, lasting + sampling)
    parts = (part / GB for part in (peak, tokenizer, weights, optimizer, gradients, activations, sampling))
    return MemoryEstimate(*(*parts, *estimate_disk(config)[:2]))


def longest_example(config: Config, longest_prompt: int) -> int:
    """The tokens that go through a model together, however small a micro-batch is to be."""
    if config.task == "rl":
        return longest_prompt + config.generation.max_answer_tokens
    if config.task == "sft":
        return config.data.max_tokens or 0
    return _TEXTS_OF_A_PAIR * (config.reward.max_tokens or config.data.max_tokens or 0)


def _fullest_pass(
    config: Config, model: Outline, ranks: int, prompt: int, budget: int
) -> tuple[int, int, int, bool]:
    """Its rows, their length, the positions read in each, and whether an update takes more passes."""
    if config.task != "rl":
        examples, length = -(-config.train.batch_size // ranks), longest_example(config, prompt)
        held, texts = min(examples, max(1, budget // length)), 1 if model.has_logits else _TEXTS_OF_A_PAIR
        return held * texts, length // texts, length // texts, examples > held
    answer = config.generation.max_answer_tokens
    answers = -(-config.train.batch_size // (ranks * config.ppo.minibatches))
    pretrains = model.has_logits and bool(config.pretrain.path)
    group = config.answers_per_prompt if model.packs(config.train.fast_path) and not pretrains else 1
    held, rows, width = _micro_batch(answers, group, prompt, answer, budget)
    return rows, width, width if pretrains else answer * held // rows, answers > held or pretrains


def _micro_batch(answers: int, group: int, prompt: int, answer: int, budget: int) -> tuple[int, int, int]:
    """The fullest one's answers, its prompts, and the tokens of a prompt with the answers that share it."""
    spans = [Span([row // group] * prompt + [row] * answer, prompt) for row in range(answers)]
    rows = packed_groups(spans, budget)[0]
    prompts = len({row // group for row in rows})
    return len(rows), prompts, prompt + answer * len(rows) // prompts


def _critic_shares_trunk(config: Config, ranks: int) -> bool:
    """Whether another model keeps the weights that the critic starts from, frozen and whole on the device."""
    start, actor = critic_start(config, may_download=False), config.actor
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
    held = visiting = 0.0
    for model, is_sharded, is_offloaded, loads_in_fp32 in _frozen_models(config, ranks):
        whole = model.frozen_bytes(size) + loads_in_fp32 * (4 - size) * model.counts.in_tables
        share = whole / ranks if is_sharded else whole
        if is_offloaded:
            visiting = max(visiting, share)
        else:
            held += share
    return held, visiting


def _decoding_bytes(config: Config, size: int, on_cpu: bool, ranks: int, prompt: int, budget: int) -> float:
    """The KV cache, with a layer's work on the prompts or with the logits and a draw's copies of them."""
    whole = files.read_config(config.actor.model)
    shape, packs = whole.get_text_config(), Outline.of(config.actor.model).packs(config.train.fast_path)
    at_once = answers_at_once(config, whole, on_cpu, ranks, prompt, packs)
    sampled, judged = (
        min(-(-asked // ranks), at_once)
        for asked in (
            max(config.train.batch_size, config.eval.answers),
            _PROBES_AT_ONCE * config.guards.probe_answers,
        )
    )
    rows, length = max(sampled, judged), prompt + config.generation.max_answer_tokens
    cache = max(sampled * length, judged * (length + RUN_ON_TOKENS)) * cached_per_token(whole) * size
    prefilled = min(rows * prompt, max(prompt, budget)) if packs else rows * prompt
    logits = rows * shape.vocab_size
    drawing = size * logits + max(size * logits, 4 * CHUNK_COPIES * min(logits, CHUNK_ELEMENTS[on_cpu]))
    return cache + max(prefilled * shape.hidden_size * PREFILL_WIDTHS * size, drawing)


def _reading_bytes(config: Config, size: int, on_cpu: bool, prompt: int, budget: int) -> int:
    """The reference's pass over an admission's answers: a layer's work, or a block of logits."""
    shape = files.read_config(config.actor.model).get_text_config()
    answer = config.generation.max_answer_tokens
    positions = min(max(budget, answer), _PROBES_AT_ONCE * config.guards.probe_answers * answer)
    logits = min(positions * shape.vocab_size, BLOCK_ELEMENTS[on_cpu])
    in_layer = (prompt + positions) * shape.hidden_size * PREFILL_WIDTHS * size
    return int(max(in_layer, size * logits + 3 * 4 * min(logits, CHUNK_ELEMENTS[on_cpu])))
