"""Loads the models that training, checking and evaluating all need."""

from collections.abc import Callable
from typing import NamedTuple

import torch

from rlhf.core.errors import InputError
from rlhf.engine.base import Engine, Placed
from rlhf.loop.schedule import total_steps
from rlhf.models.actor import end_token_ids, load_for_actor, make_trainable, pin_long_rope
from rlhf.models.added_tokens import train_tokens
from rlhf.models.learners import learner_options, place_learner, require_trainable
from rlhf.models.reference import load_reference
from rlhf.rewards.total import Reward
from rlhf.rollout.content import Vocabulary
from rlhf.rollout.sampler import Sampler
from rlhf.tasks.inputs import Inputs


class Parts(NamedTuple):
    actor: Placed
    sampler: Sampler
    reward: Reward
    second_opinions: list[Reward]
    """One, or none."""


def load_parts(inputs: Inputs, engine: Engine, note: Callable[[str], None], *, trainable: bool) -> Parts:
    """Models are loaded and placed one at a time, so that no rank holds more than one of them whole."""
    config, _, prompts = inputs
    reward = Reward(config, engine, note)
    steps = total_steps(config.train, len(prompts.train) * config.answers_per_prompt)
    reward.expect(steps, prompts.unread_columns)
    second = []
    if config.eval.reward:
        second.append(Reward(config.model_copy(update={"reward": config.eval.reward}), engine, note))
        second[0].expect(steps, [])
    return Parts(*load_sampler(inputs, engine, note, trainable=trainable), reward, second)


def load_sampler(
    inputs: Inputs, engine: Engine, note: Callable[[str], None], *, trainable: bool
) -> tuple[Placed, Sampler]:
    config, tokenizer, prompts = inputs
    if trainable:
        require_trainable(config, "actor", config.actor.model)
    note(f"Loading {config.actor.model}")
    torch.manual_seed(config.seed)
    options = learner_options(config, engine, "actor")
    module = engine.ranks.together(lambda: load_for_actor(config.actor.model, options, config))
    # A spare added token that no text uses is common, and harmless.
    if tokenizer.vocab_size > module.vocabulary_size:
        raise InputError(
            f"The tokenizer of '{config.actor.model}' has {tokenizer.vocab_size} tokens, and the model only "
            f"{module.vocabulary_size} embeddings. Save the model with the tokenizer it was trained with."
        )
    ends = end_token_ids(module, tokenizer, config.generation.stop_tokens)
    markers, stops = config.generation.end_markers, config.generation.stop_strings
    vocabulary = Vocabulary(tokenizer, module.vocabulary_size, ends, markers, engine.device, stops)
    actor: Placed
    if trainable:
        make_trainable(module, config.actor)
        if config.actor.lora_rank:
            train_tokens(module, tokenizer, config.actor.lora_tokens)
        actor = place_learner(module, config, engine, "actor", note)
    else:
        actor = engine.frozen(module, shard=False, offload=False)
    reference = load_reference(config, engine, actor)
    longest = prompts.longest + config.generation.max_answer_tokens - 1
    if crossed := pin_long_rope(module, longest):
        note(f"Sequences may pass {crossed} tokens, so LongRoPE's long factors are used for all of them.")
    pin_long_rope(reference.module, longest)
    return actor, Sampler(config, engine.ranks, vocabulary, reference)
