"""Loads what training, checking and evaluating all need, cheapest checks first."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

from rlhf.config import Config
from rlhf.data.prompts import PromptSet, check_sources, load_prompts
from rlhf.engine.base import Engine, Placed
from rlhf.errors import InputError
from rlhf.models import files
from rlhf.models.actor import LanguageModel, end_token_ids, load_language_model
from rlhf.models.loading import LoadOptions
from rlhf.models.reference import load_reference
from rlhf.rewards.total import Reward
from rlhf.rollout.content import Vocabulary
from rlhf.runs.trackers import check_trackers


@dataclass(frozen=True)
class Parts:
    config: Config
    """With the defaults that depend on the model filled in."""
    engine: Engine
    prompts: PromptSet
    vocabulary: Vocabulary
    actor: Placed
    reference: Placed
    reward: Reward


class Inputs(NamedTuple):
    config: Config
    tokenizer: Any
    prompts: PromptSet


def load_parts(
    inputs: Inputs,
    engine: Engine,
    note: Callable[[str], None],
    place_actor: Callable[[LanguageModel], Placed],
) -> Parts:
    """Models are loaded and placed one at a time, so that no rank holds more than one of them whole."""
    config, tokenizer, prompts = inputs
    reward = Reward(config, engine, note)
    note(f"Loading {config.actor.model}")
    torch.manual_seed(config.seed)
    options = learner_options(config, engine, config.actor.lora_rank)
    module = engine.ranks.together(lambda: load_language_model(config.actor.model, options))
    # A spare added token that no text uses is common, and harmless.
    if tokenizer.vocab_size > module.vocabulary_size:
        raise InputError(
            f"The tokenizer of '{config.actor.model}' has {tokenizer.vocab_size} tokens, and the model only "
            f"{module.vocabulary_size} embeddings. Save the model with the tokenizer it was trained with."
        )
    ends = end_token_ids(module, tokenizer, config.generation.stop_tokens)
    vocabulary = Vocabulary(
        tokenizer, module.vocabulary_size, ends, config.generation.end_markers, engine.device
    )
    actor = place_actor(module)
    return Parts(config, engine, prompts, vocabulary, actor, load_reference(config, engine, actor), reward)


def learner_options(config: Config, engine: Engine, lora_rank: int) -> LoadOptions:
    """Under LoRA the loaded weights stay frozen, so the compute type is enough."""
    return LoadOptions(engine.dtype if lora_rank else torch.float32, config.train.fast_path)


def read_inputs(config: Config, note: Callable[[str], None]) -> Inputs:
    """Everything that needs no weights, so that a slip costs no large download."""
    check_trackers(config.log)
    check_sources(config.data)
    others = [config.critic.model, *(source.model for source in config.reward.sources)]
    for location in filter(None, others):
        files.read_config(location)
    readers = filter(None, (config.actor.model, config.reference.model))
    context = min(files.context_length(files.read_config(location)) or 10**9 for location in readers)
    tokenizer = files.load_tokenizer(config.actor.model, config.actor.special_tokens)

    data, generation = config.data, config.generation
    if "max_prompt_tokens" not in data.model_fields_set and data.max_prompt_tokens > context // 2:
        data = data.model_copy(update={"max_prompt_tokens": context // 2})
    prompts = load_prompts(data, tokenizer, config.seed)
    for line in prompts.notes:
        note(line)
    room = context - prompts.longest
    if generation.max_answer_tokens > room:
        if "max_answer_tokens" in generation.model_fields_set or room < max(
            1, generation.min_answer_tokens or 0
        ):
            raise InputError(
                f"A prompt of {prompts.longest} tokens and an answer of {generation.max_answer_tokens} "
                f"do not fit in the actor's context of {context}. Lower generation.max_answer_tokens "
                "or data.max_prompt_tokens."
            )
        note(f"Answers are limited to {room} tokens, to fit the actor's context of {context}.")
        generation = generation.model_copy(update={"max_answer_tokens": room})
    return Inputs(config.model_copy(update={"data": data, "generation": generation}), tokenizer, prompts)
