"""Where the critic starts from, and putting a trained head on the calibrated scale."""

from collections.abc import Sequence
from typing import Any

import torch
from transformers import AutoModel, AutoModelForCausalLM, AutoModelForSequenceClassification

from rlhf.config import Config
from rlhf.engine.base import WEIGHT, Learner
from rlhf.engine.ranks import Ranks
from rlhf.errors import InputError
from rlhf.models import files, value
from rlhf.models.batch import Span, read_spans
from rlhf.models.loading import LoadOptions, load_transformer
from rlhf.models.value import Format, Head, ValueModel


def load_critic(config: Config, tokenizer: Any, options: LoadOptions) -> tuple[ValueModel, bool]:
    """The critic, and whether its head still scores on a reward model's own scale."""
    named = config.critic.model
    if named and not _reads_actor_tokens(named, config, tokenizer):
        raise InputError(
            f"critic.model '{named}' has another vocabulary than the actor's, or too short a context. "
            "The critic reads the actor's tokens: use a model of its family, or leave critic.model out."
        )
    candidate = named or config.reward.model
    if candidate and (named or _reads_actor_tokens(candidate, config, tokenizer)):
        found = value.detect_format(candidate)
        if found is Format.EXPORTED_CRITIC:
            return value.load_exported_critic(candidate, options), False
        if found is Format.DEEPSPEED_CHAT:
            return value.load_deepspeed_chat(candidate, options), True
        if found is Format.CLASSIFIER:
            model = value.as_value_model(
                load_transformer(AutoModelForSequenceClassification, candidate, options)
            )
            if model is not None:
                return (
                    (model, True)
                    if len(model.head.weight) == 1
                    else (_with_new_head(model.transformer), False)
                )
            if named:
                raise InputError(f"critic.model '{named}' is not a causal model. Leave critic.model out.")
    start = named or config.actor.model
    trunk_class = AutoModelForCausalLM if files.adapter_base(start) else AutoModel
    return _with_new_head(load_transformer(trunk_class, start, options).base_model), False


def _with_new_head(trunk: Any) -> ValueModel:
    """Zero is the reference's mean reward, and so the best first guess."""
    return ValueModel(trunk, Head(torch.zeros(1, value.output_width(trunk.config))))


def _reads_actor_tokens(location: str, config: Config, tokenizer: Any) -> bool:
    model, actor = files.read_config(location), files.read_config(config.actor.model)
    needed = config.data.max_prompt_tokens + config.generation.max_answer_tokens
    if (files.context_length(model) or needed) < min(needed, files.context_length(actor) or needed):
        return False
    if model.get_text_config().vocab_size < len(tokenizer):
        return False
    theirs = files.load_tokenizer(location, config.actor.special_tokens).get_vocab()
    return tokenizer.get_vocab().items() <= theirs.items()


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
