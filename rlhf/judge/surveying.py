"""Has a model answer with no help, sampled and greedy, and has the reference read what it says."""

from collections.abc import Sequence
from dataclasses import replace

from rlhf.core.streams import Stream
from rlhf.data.prompt import Prompt
from rlhf.engine.base import Placed
from rlhf.judge.reading import Reading, SampledReading, Survey
from rlhf.rollout.sampler import Rollout, Sampler


def survey(
    sampler: Sampler, model: Placed, prompts: Sequence[Prompt], stream: Stream, start: int
) -> tuple[Survey, Rollout]:
    """Collective, and the same on every rank."""
    rollout = sampler.roll_out(model, prompts, stream, start, for_reading=True)
    if rollout.fault:
        return Survey(), rollout
    ranks, vocabulary = sampler.ranks, sampler.vocabulary
    others = ranks.share([*prompts[1:], prompts[0]])
    misplaced = [replace(answer, prompt=other) for answer, other in zip(rollout.answers, others, strict=True)]
    elsewhere = sampler.replay_reference(misplaced, rollout.distribution)
    own = []
    for answer, here, there in zip(rollout.answers, rollout.reference, elsewhere, strict=True):
        assert here.entropy is not None
        own.append(
            (
                answer.tokens,
                (-here.logprobs - here.entropy).tolist(),
                float((here.logprobs - there.logprobs).sum()),
            )
        )
    sampled = [
        SampledReading(prompt.text, text, vocabulary.words(text), tokens, surprises, relevance, stats)
        for prompt, text, (tokens, surprises, relevance), stats in zip(
            prompts, rollout.texts, ranks.join(own), rollout.stats, strict=True
        )
    ]
    return Survey(sampled, greedy_readings(sampler, model, prompts)), rollout


def greedy_readings(sampler: Sampler, model: Placed, prompts: Sequence[Prompt]) -> dict[str, Reading]:
    distinct = {prompt.text: prompt for prompt in prompts}
    texts = zip(distinct, sampler.greedy_texts(model, list(distinct.values())), strict=True)
    return {prompt: Reading(prompt, text, sampler.vocabulary.words(text)) for prompt, text in texts}
