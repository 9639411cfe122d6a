"""Has a fine-tuned model answer, and sets its answers against those that it was taught.

It differs from its base on purpose, so the taught answers take the reference's place in the judge's limits.
"""

from collections.abc import Sequence
from typing import NamedTuple

from rlhf.config import Config
from rlhf.config.goal import GoalConfig
from rlhf.config.schema import GenerationConfig
from rlhf.core.findings import ADVICE, Finding
from rlhf.core.streams import Stream
from rlhf.data.prompt import Prompt
from rlhf.engine.base import Learner
from rlhf.engine.ranks import Ranks
from rlhf.guards import limits
from rlhf.guards.measures import Expected, Survey
from rlhf.guards.reading import AnswerStats, Reading
from rlhf.models import files
from rlhf.models.room import RUN_ON_TOKENS
from rlhf.rollout.content import Vocabulary
from rlhf.rollout.sampler import Sampler

_SHOWN_CHARACTERS = 80


class TaughtAnswer(NamedTuple):
    prompt: Prompt
    tokens: list[int]
    is_plain_text: bool
    """Then the prompt is the text's first half. Any small model loops in a greedy continuation of that."""


def poor_answers(
    config: Config,
    actor: Learner,
    vocabulary: Vocabulary,
    ranks: Ranks,
    taught: Sequence[TaughtAnswer],
    step: int,
) -> list[Finding]:
    """One warning, or none. Collective."""
    # Of answers with no words, such as a class's token or a smiley, all that can be read is that they end.
    worded = [each for each in taught if vocabulary.words(vocabulary.text(each.prompt.tokens, each.tokens))]
    if not (taught := worded or taught):
        return []
    limit = 2 * max(len(each.tokens) for each in taught)
    if context := files.context_length(actor.module.transformer.config):
        limit = max(1, min(limit, context - max(len(each.prompt.tokens) for each in taught)))
    generation = GenerationConfig(max_answer_tokens=limit)
    sampler = Sampler(config.model_copy(update={"generation": generation}), ranks, vocabulary, actor)
    prompts = [taught[index % len(taught)].prompt for index in range(sampler.whole_batch(len(taught)))]
    asked = [each for each in taught if not each.is_plain_text]
    actor.make_room()
    answers, greedy = sampler.sampled_and_greedy(
        actor, prompts, Stream.EVALUATION, 0, [each.prompt for each in asked], RUN_ON_TOKENS
    )
    own = Survey(sampler.gathered(prompts, answers, [], False, sampler.unaided).readings, greedy)
    usual = Survey(*([_reading(each, vocabulary, limit) for each in group] for group in (taught, asked)))
    # Taught answers are samples. Where any prompt could have any of them, the likeliest is the same for all.
    sampled, both = (
        limits.judge(survey, usual, Expected(usual.sampled, goal), step, config.guards.warn_only).findings
        for survey, goal in ((Survey(own.sampled), GoalConfig()), (own, GoalConfig(same_answers=True)))
    )
    faults = both + [each for each in sampled if each.kind == "mode_collapse"]
    faults = [each for each in faults if worded or each.kind == "no_stop"]
    return [Finding("poor_answers", step, _message(faults, own))] if faults else []


def _reading(taught: TaughtAnswer, vocabulary: Vocabulary, limit: int) -> Reading:
    """As if the model had said it."""
    tokens = taught.tokens[:limit]
    text = vocabulary.text(taught.prompt.tokens, tokens)
    stats = AnswerStats(len(vocabulary.words(text)), tokens[-1] in vocabulary.end_ids, tokens=len(tokens))
    return Reading(taught.prompt.text, text, stats, vocabulary.markers, tokens)


def _message(faults: list[Finding], own: Survey) -> str:
    """Without the judge's advice, which is about rewards."""
    seen = "; ".join(
        f"{each.message.removesuffix(f'. {ADVICE[each.kind]}')} ({each.kind})" for each in faults
    )
    seen = seen.replace("reference:", "taught answers:")
    example = (own.greedy or own.sampled)[0].text[:_SHOWN_CHARACTERS]
    return (
        f"{seen}. One answer begins {example!r}. See with `rlhf check` that the rows teach what you mean. If "
        "they do, train on with more steps or a higher actor.learning_rate."
    )
