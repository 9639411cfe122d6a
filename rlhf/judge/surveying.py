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
    ranks, vocabulary = sampler.ranks, sampler.vocabulary
    answers, greedy = sampler.sampled_and_greedy(model, prompts, stream, start)
    others = ranks.share([*prompts[1:], prompts[0]])
    misplaced = [replace(answer, prompt=other) for answer, other in zip(answers, others, strict=True)]
    # In one pass, which computes each prompt once for its own answer and its neighbour's.
    read = sampler.replay_reference(answers + misplaced, sampler.unaided, with_entropy=True)
    in_place, elsewhere = read[: len(answers)], read[len(answers) :]
    rollout = sampler.gathered(prompts, answers, in_place, model is not sampler.reference, sampler.unaided)
    if rollout.fault:
        return Survey(), rollout
    own = []
    for answer, here, there in zip(answers, in_place, elsewhere, strict=True):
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
    return Survey(sampled, _readings(sampler, prompts, greedy)), rollout


def greedy_readings(sampler: Sampler, model: Placed, prompts: Sequence[Prompt]) -> dict[str, Reading]:
    distinct = list({prompt.text: prompt for prompt in prompts}.values())
    return _readings(sampler, distinct, sampler.greedy_texts(model, distinct))


def _readings(sampler: Sampler, prompts: Sequence[Prompt], texts: Sequence[str]) -> dict[str, Reading]:
    return {
        prompt.text: Reading(prompt.text, text, sampler.vocabulary.words(text))
        for prompt, text in zip(prompts, texts, strict=True)
    }
