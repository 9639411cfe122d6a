"""Where the critic starts from, and putting a trained head on the calibrated scale."""

from collections.abc import Sequence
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
from rlhf.models.loading import LoadOptions, learner_options, load_transformer
from rlhf.models.lora import share_frozen_weights
from rlhf.models.value import Format, Head, ValueModel


def critic_start(config: Config) -> str:
    """The model that the critic starts from, found without loading any weights."""
    named, reward = config.critic.model, config.reward.model
    if named and not _reads_actor_tokens(named, config):
        raise InputError(
            f"critic.model '{named}' has another vocabulary than the actor's, or too short a context. "
            "The critic reads the actor's tokens: use a model of its family, or leave critic.model out."
        )
    if not named and reward and _reads_actor_tokens(reward, config) and _has_value_head(reward):
        return reward
    return named or config.actor.model


def shares_trunk(config: Config) -> bool:
    """Under LoRA neither learner changes the loaded weights, so one copy serves, unless ZeRO-3 shards it."""
    whole_and_frozen = all(each.lora_rank and each.zero_stage < 3 for each in (config.actor, config.critic))
    return whole_and_frozen and critic_start(config) == config.actor.model


def place_critic(config: Config, engine: Engine, actor: Learner) -> tuple[Learner, bool]:
    """The critic, and whether its head still scores on a reward model's own scale."""
    options = learner_options(config, engine, config.critic.lora_rank)
    module, on_raw_scale = engine.ranks.together(lambda: load_critic(config, options))
    torch.manual_seed(config.seed)
    make_trainable(module, config.critic)
    if shares_trunk(config):
        share_frozen_weights(module.transformer, actor.module.transformer.base_model)
    return engine.learner(module, config.critic), on_raw_scale


def load_critic(config: Config, options: LoadOptions) -> tuple[ValueModel, bool]:
    model, needs_calibration = _load_critic(config, options)
    model.load_in_fp32 = lambda: _load_critic(config, LoadOptions())[0]
    return model, needs_calibration


def _load_critic(config: Config, options: LoadOptions) -> tuple[ValueModel, bool]:
    start = critic_start(config)
    found = value.detect_format(start) if start in (config.critic.model, config.reward.model) else None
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


def _has_value_head(location: str) -> bool:
    found = value.detect_format(location)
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
