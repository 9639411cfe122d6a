"""What every model that is trained goes through: how it is loaded, and how it is handed to the engine."""

from collections.abc import Callable

import torch

from rlhf.config import Config
from rlhf.core.errors import InputError
from rlhf.engine.base import Engine, Learner
from rlhf.engine.experts import find_experts
from rlhf.models import files
from rlhf.models.batch import SpanModel
from rlhf.models.four_bit import four_bit_layers
from rlhf.models.layers import recompute
from rlhf.models.loading import LoadOptions
from rlhf.models.quantization import is_stored_in_4_bits


def learner_options(config: Config, engine: Engine, name: str) -> LoadOptions:
    """Under LoRA the loaded weights stay frozen, so the compute type is enough."""
    if config.learners[name].lora_rank:
        return LoadOptions(engine.dtype, config.train.fast_path, quantize=bool(config.quantization_of(name)))
    mapped_for = engine.dtype if engine.ranks.size > 1 else None
    return LoadOptions(torch.float32, config.train.fast_path, mapped_for=mapped_for)


def require_trainable(config: Config, name: str, location: str) -> None:
    """Before any weight is loaded."""
    settings = config.learners[name]
    if not is_stored_in_4_bits(location, files.read_config(location)) or files.adapter_base(location):
        return
    if not settings.lora_rank:
        raise InputError(
            f"'{location}' is stored in 4 bits, and such weights cannot be trained. Set {name}.lora_rank, "
            "for example to 16, or use the 16-bit checkpoint."
        )
    if settings.zero_stage == 3:
        raise InputError(
            f"'{location}' is stored in 4 bits, which ZeRO stage 3 cannot shard. Set {name}.zero_stage to 2 "
            "or less, or use the 16-bit checkpoint."
        )


def place_learner(
    module: SpanModel, config: Config, engine: Engine, name: str, note: Callable[[str], None] | None = None
) -> Learner:
    """`module` has its adapters by now."""
    settings, experts = config.learners[name], find_experts(module).values()
    if experts and note:
        weights = [weight for layer in experts for weight in layer.parameters(recurse=False)]
        share = sum(weight.numel() for weight in weights)
        if settings.lora_rank and not settings.lora_experts:
            note(
                f"The experts ({share:,} weights) and their routers are frozen: LoRA adapts only linear "
                f"layers. To adapt the experts too, set {name}.lora_experts=true."
            )
        if four_bit_layers(module):
            note(f"The experts ({share:,} weights) are not quantised: only linear layers are held in 4 bits.")
    if settings.zero_stage == 3 and engine.ranks.size > 1 and not settings.lora_experts:
        for layer in experts:
            recompute(layer)  # else autograd holds every layer's gathered experts until the backward pass
    ema_decay = config.actor.ema_decay if name == "actor" and config.actor.ema else None
    return engine.learner(module, settings, ema_decay)
