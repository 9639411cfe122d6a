"""Where the critic starts from, and putting a trained head on the calibrated scale."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
from transformers import AutoModelForCausalLM, AutoModelForSequenceClassification

from rlhf.config import Config
from rlhf.core.errors import InputError
from rlhf.engine.base import WEIGHT, Engine, Learner
from rlhf.engine.ranks import Ranks
from rlhf.models import files, value
from rlhf.models.actor import make_trainable
from rlhf.models.batch import Span, read_spans
from rlhf.models.learners import learner_options, place_learner, require_trainable
from rlhf.models.loading import LoadOptions, load_transformer
from rlhf.models.value import Format, Head, ValueModel


def critic_start(config: Config, may_download: bool = True) -> str:
    """The model that the critic starts from, found without loading any weights."""
    named, reward = config.critic.model, config.reward.model
    if named and not _reads_actor_tokens(named, config):
        raise InputError(
            f"critic.model '{named}' has another vocabulary than the actor's, or too short a context. "
            "The critic reads the actor's tokens: use a model of its family, or leave critic.model out."
        )
    if not named and reward and _reads_actor_tokens(reward, config) and _has_value_head(reward, may_download):
        return reward
    return named or config.actor.model


def exports_adapters(config: Config, may_download: bool = True) -> bool:
    """Under LoRA, unless only this package can load the model that they would name as their base."""
    start = critic_start(config, may_download)
    if not config.critic.lora_rank or value.detect_format(start, may_download) is Format.DEEPSPEED_CHAT:
        return False
    return files.takes_adapters(start)


def is_critic_quantized(config: Config, may_download: bool = True) -> bool:
    """Not if it can share the trunk of the reward model, which is not."""
    if not config.quantization_of("critic"):
        return False
    return critic_start(config, may_download) != config.reward.model or config.reward.offload


def place_critic(config: Config, engine: Engine) -> tuple[Learner, bool]:
    """The critic, and whether its head still scores on a reward model's own scale."""
    options = replace(learner_options(config, engine, "critic"), quantize=is_critic_quantized(config))
    require_trainable(config, "critic", critic_start(config))
    module, on_raw_scale = engine.ranks.together(lambda: load_critic(config, options))
    torch.manual_seed(config.seed)
    make_trainable(module, config.critic)
    return place_learner(module, config, engine, "critic"), on_raw_scale


def load_critic(config: Config, options: LoadOptions) -> tuple[ValueModel, bool]:
    start = critic_start(config)
    found = value.detect_format(start) if start in (config.critic.model, config.reward.model) else None
    model, needs_calibration = _load_critic(start, found, options)
    model.load_in_fp32 = lambda: _load_critic(start, found, LoadOptions())[0]
    model.adapter_base = start if exports_adapters(config) else None
    return model, needs_calibration


def _load_critic(start: str, found: Format | None, options: LoadOptions) -> tuple[ValueModel, bool]:
    if found is Format.EXPORTED_CRITIC:
        return value.load_exported_critic(start, options), False
    if found is Format.DEEPSPEED_CHAT:
        return value.load_deepspeed_chat(start, options), True
    if found is Format.CLASSIFIER:
        model = value.as_value_model(load_transformer(AutoModelForSequenceClassification, start, options))
        if model is None:
            raise InputError(f"critic.model '{start}' is not a causal model. Leave critic.model out.")
        return (model, True) if len(model.head.weight) == 1 else (_with_new_head(model.transformer), False)
    trunk_class = (
        AutoModelForCausalLM if files.adapter_base(start) else files.trunk_class(files.read_config(start))
    )
    return _with_new_head(load_transformer(trunk_class, start, options).base_model), False


def _with_new_head(trunk: Any) -> ValueModel:
    """Zero is the reference's mean reward, and so the best first guess."""
    return ValueModel(trunk, Head(torch.zeros(1, value.output_width(trunk.config))))


def _has_value_head(location: str, may_download: bool) -> bool:
    if "cut_short" in getattr(files.read_config(location), "rlhf_junk", ()):
        return False  # it was taught that a cut-off answer is junk, and so scores every prefix as junk
    found = value.detect_format(location, may_download)
    if found is not Format.CLASSIFIER:
        return found is not Format.NO_HEAD
    with files.loading(location), torch.device("meta"):
        return value.is_causal(
            files.from_config(AutoModelForSequenceClassification, files.read_config(location))
        )


def _reads_actor_tokens(location: str, config: Config) -> bool:
    model, actor = files.read_config(location), files.read_config(config.actor.model)
    needed = config.data.max_prompt_tokens + config.generation.max_answer_tokens
    if (files.context_length(model) or needed) < min(needed, files.context_length(actor) or needed):
        return False
    ours = files.load_tokenizer(config.actor.model, config.actor.special_tokens).get_vocab()
    if model.get_text_config().vocab_size < len(ours):
        return False
    return ours.items() <= files.load_tokenizer(location, config.actor.special_tokens).get_vocab().items()


def calibrate_head(critic: Learner, spans: Sequence[Span], ranks: Ranks) -> None:
    """Shift and scale the head as the reward is: to mean 0 and spread 1 on the reference's answers."""
    answers = ranks.join([values[:, 0].double().cpu() for values in read_spans(critic, spans)])
    everywhere, at_the_end = torch.cat(answers), torch.stack([values[-1] for values in answers])
    mean = float(everywhere.mean())
    spread = max(float(everywhere.std(correction=0)), float(at_the_end.std(correction=0)))
    if not everywhere.isfinite().all():
        return  # the first step reports it
    scale = spread if spread > 1e-6 * abs(mean) else 1.0
    critic.write("head.weight", WEIGHT, critic.read("head.weight", WEIGHT) / scale)
    critic.write("head.bias", WEIGHT, (critic.read("head.bias", WEIGHT) - mean) / scale)
